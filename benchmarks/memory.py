"""A worker with the default budget, and its monitor, behind backlogs that would take many times as much."""

import json
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import xxhash

from benchmarks import join
from benchmarks.bench import Bench, Lane, Options
from benchmarks.gate.contenders import WORKER
from benchmarks.join import city
from benchmarks.programs import Program, running
from benchmarks.report import mebibytes, print_table, verdict
from headrace.catalog.catalog import Catalog
from headrace.contracts.workspace import Workspace
from headrace.kafka import clients
from headrace.kafka.cluster import Cluster
from headrace.ops.apply.workspace import apply
from headrace.ops.status import status
from headrace.pipelines.processor.budget import DEFAULT_BYTES
from headrace.schemas.avro.encoding import sized, varint
from headrace.schemas.envelope import frame

MOST_RATIO = 1.25

_CONTRACT = """\
apiVersion: v3.2.0
kind: DataContract
id: {name}
version: 1.0.0
status: active
team: {{name: bench}}
schema:
  - name: Ping
    properties:
      - {{name: id, logicalType: string, required: true, primaryKey: true}}
"""
_STALL_SECONDS = 120


class Backlog(NamedTuple):
    """Streams whose records are an id and a body, of this Avro type and encoding."""

    streams: int
    partitions: int
    type: Any
    body: bytes


def run(bench: Bench, options: Options) -> bool:
    rows, ratios = [], []
    for name, (title, records, measure) in _CASES.items():
        if name in options.only or not set(options.only) & set(_CASES):
            with bench.lane() as lane:
                lane.write_environment()
                peak, seconds = measure(lane, count := options.records or records)
            ratios.append(peak / DEFAULT_BYTES)
            figures = {
                "Seconds": f"{seconds:.0f}",
                "Peak MiB": mebibytes(peak),
                "Of the budget": f"{ratios[-1]:.2f}",
            }
            rows.append({"Backlog": title, "Records": f"{count:,}", **figures})
    print_table(rows)
    return verdict(f"at most {MOST_RATIO} times the budget", f"{max(ratios):.2f}", max(ratios) <= MOST_RATIO)


def _gates(backlog: Backlog, lane: Lane, records: int) -> tuple[int, float]:
    names, each = [f"stream{number}" for number in range(backlog.streams)], records // backlog.streams
    for name in names:
        _write_stream(lane.folder, name, backlog)
    apply(Workspace(lane.folder), lane.env)
    catalog = Catalog(Cluster(lane.env))
    sent = {name: _send(catalog, name, backlog.body, each) for name in names}
    began = time.monotonic()
    with running(WORKER, lane.folder) as worker:
        peak, seconds = _until_accepted(worker, catalog, names, each), time.monotonic() - began
    for name in names:
        validated = catalog.cluster.topic(catalog.get(name).topics.validated).partitions
        values = (message.value() for message in catalog.cluster.read(catalog.cluster.spans(validated)))
        if sum(map(xxhash.xxh3_64_intdigest, values)) != sent[name]:
            raise click.ClickException(
                f"the validated topic of {name} does not hold the records that were sent"
            )
    return peak, seconds


def _join(lane: Lane, records: int) -> tuple[int, float]:
    """The gates send most records through their inboxes, so the join can let none go until it catches up."""
    shutil.copytree(Path(join.__file__).parent / "workspace", lane.folder, dirs_exist_ok=True)
    (lane.folder / "contracts/pings.odcs.yaml").write_text(_CONTRACT.format(name="pings"))
    apply(Workspace(lane.folder), lane.env)
    catalog, names = Catalog(Cluster(lane.env)), ["orders", "drivers"]
    sides = city.side(records // 2, 1), city.side(records // 2, 2)
    for name, places in zip(names, sides, strict=True):
        city.send(catalog, name, places, astray=True)
    manifest, began = catalog.get_join("near"), time.monotonic()
    with running(WORKER, lane.folder) as worker:
        peak = _until_accepted(worker, catalog, names, records // 2)
        peak, seconds = max(peak, join.follow(worker, catalog.cluster, manifest)[1]), time.monotonic() - began
    expected = city.distances(*sides)
    join.require_matches(catalog.cluster, manifest.topics.matches, len(expected), float(expected.sum()))
    return peak, seconds


def _write_stream(folder: Path, name: str, backlog: Backlog) -> None:
    fields = [{"name": "id", "type": "string"}, {"name": "body", "type": backlog.type}]
    files = {
        f"contracts/{name}.odcs.yaml": _CONTRACT.format(name=name),
        f"schemas/{name}.avsc": json.dumps({"type": "record", "name": "Ping", "fields": fields}),
        f"pipelines/{name}.yaml": f"contract: contracts/{name}.odcs.yaml\nschema: schemas/{name}.avsc\n"
        f"partitions: {backlog.partitions}\n",
    }
    for path, text in files.items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(text)


def _send(catalog: Catalog, name: str, body: bytes, records: int) -> int:
    """Compressed with LZ4. Gives a digest of the values."""
    manifest, digest = catalog.get(name), 0
    producer = clients.producer(catalog.cluster.env, {"linger.ms": 100})
    for number in range(records):
        value = frame(manifest.schema_id, sized(key := b"%032x" % number) + body)
        producer.produce(manifest.topics.raw, value, key)
        digest += xxhash.xxh3_64_intdigest(value)
        if number % 5_000 == 4_999:
            producer.flush()
    producer.flush()
    return digest


def _until_accepted(worker: Program, catalog: Catalog, names: list[str], each: int) -> int:
    """The most resident memory that any poll saw."""
    peak, moved = 0, time.monotonic()
    for name in names:
        accepted = 0
        while accepted < each:
            for _ in range(40):
                peak = max(peak, worker.resident_bytes())
                time.sleep(0.025)
            if (now := status(catalog, name)["accepted"]) > accepted:
                accepted, moved = now, time.monotonic()
            elif time.monotonic() - moved > _STALL_SECONDS:
                raise worker.failure(f"stalled after {accepted:,} records of {name}")
    return peak


_UNIONS = Backlog(
    1, 4, {"type": "array", "items": ["null", "long", "string"]}, varint(2_500) + b"\x02\x0e" * 2_500 + b"\0"
)
_CASES: dict[str, tuple[str, int, Callable[[Lane, int], tuple[int, float]]]] = {
    "large": (
        "Records of 100 KB on 24 partitions",
        30_000,
        partial(_gates, Backlog(1, 24, "string", sized(b"x" * 100_000))),
    ),
    "eight": (
        "Eight streams, records of 5 KB",
        320_000,
        partial(_gates, Backlog(8, 4, "string", sized(b"x" * 5_000))),
    ),
    "unions": ("Arrays of unions, 5 KB each", 10_000, partial(_gates, _UNIONS)),
    "joined": ("A join behind gates that use their inboxes", 1_000_000, _join),
}
CONTENDERS = tuple(_CASES)
