"""One worker joins orders with drivers, at one size and at ten times that."""

import math
import shutil
import struct
import sys
import time
from pathlib import Path
from statistics import median

import click

from benchmarks.bench import Bench, Lane, Options
from benchmarks.join import city
from benchmarks.programs import Program, running
from headrace.catalog.catalog import Catalog
from headrace.catalog.join_manifest import JoinManifest
from headrace.kafka.cluster import Cluster

CONTENDERS = ("headrace",)
RECORDS = 200_000
LEAST_PER_SECOND = 20_000
#: How much more a record or match may cost at ten times the size.
MOST_GROWTH = 1.25

_HEADRACE = [sys.executable, "-m", "headrace"]


def run(bench: Bench, options: Options) -> bool:
    click.echo("\n| Records | Matches | Median seconds | Records/s | µs a record or match | Peak MiB |")
    click.echo("|--:|--:|--:|--:|--:|--:|")
    rates, costs = [], []
    for records in (size := options.records or RECORDS), 10 * size:
        sides = city.side(records // 2, 1), city.side(records // 2, 2)
        expected = city.distances(*sides)
        runs = _runs(bench, sides, (len(expected), float(expected.sum())), options.runs)
        seconds, peak = median(one[0] for one in runs), max(one[1] for one in runs)
        rates.append(records / seconds)
        costs.append(seconds * 1e6 / (records + len(expected)))
        cells = (
            f"{records:,}",
            f"{len(expected):,}",
            f"{seconds:.1f}",
            f"{rates[-1]:,.0f}",
            f"{costs[-1]:.1f}",
        )
        click.echo(f"| {' | '.join(cells)} | {peak / 2**20:,.0f} |")
    met = min(rates) >= LEAST_PER_SECOND and costs[1] <= MOST_GROWTH * costs[0]
    target = f"{LEAST_PER_SECOND:,} records/s, and at most {MOST_GROWTH} times the cost at ten times the size"
    click.echo(f"\nTarget: {target}. {'Met' if met else 'MISSED'}, at {costs[1] / costs[0]:.2f} times.")
    return met


def _runs(
    bench: Bench, sides: tuple[city.Side, ...], expected: tuple[int, float], runs: int
) -> list[tuple[float, int]]:
    """The streams are validated once. Each run is a join of its own, which reads them from the start."""
    with bench.lane() as lane:
        catalog, timings = _validated(lane, sides), []
        pipeline = lane.folder / "pipelines/near.yaml"
        for number in range(runs):
            pipeline = pipeline.rename(pipeline.with_stem(f"near{number}"))
            _command(lane, "apply")
            manifest = catalog.get_join(pipeline.stem)
            with running([*_HEADRACE, "run", "--env", "bench", "--only", "joins"], lane.folder) as program:
                timings.append(follow(program, catalog.cluster, manifest))
            require_matches(catalog.cluster, manifest.topics.matches, *expected)
    return timings


def _validated(lane: Lane, sides: tuple[city.Side, ...]) -> Catalog:
    shutil.copytree(Path(__file__).parent / "workspace", lane.folder, dirs_exist_ok=True)
    lane.write_environment()
    _command(lane, "apply")
    catalog = Catalog(Cluster(lane.env))
    for stream, places in zip(("orders", "drivers"), sides, strict=True):
        city.send(catalog, stream, places)
    _command(lane, "run", "--drain", "--only", "gate")
    return catalog


def _command(lane: Lane, *arguments: str) -> None:
    with running([*_HEADRACE, *arguments, "--env", "bench"], lane.folder) as program:
        program.finish()


def follow(program: Program, cluster: Cluster, manifest: JoinManifest) -> tuple[float, int]:
    """From the join's first commit until it has committed all of both sides and of its inbox."""
    sources = cluster.ends([p for name in manifest.sources for p in cluster.topic(name).partitions])
    inbox, started, peak = cluster.topic(manifest.topics.inbox).partitions, 0.0, 0
    while True:
        time.sleep(0.025)
        peak, committed = (
            max(peak, program.resident_bytes()),
            cluster.committed(manifest.group, [*sources, *inbox]),
        )
        started = started or (time.monotonic() if committed else 0.0)
        # The last offset of each is a transaction's marker.
        behind = (
            committed[p].offset < end - 1
            for ends in (sources, cluster.ends(inbox))
            for p, end in ends.items()
        )
        if len(committed) == len(sources) + len(inbox) and not any(behind):
            return time.monotonic() - started, peak


def require_matches(cluster: Cluster, topic: str, count: int, total: float) -> None:
    messages = cluster.read(cluster.spans(cluster.topic(topic).partitions))
    metres = [struct.unpack("<d", message.value()[-8:])[0] for message in messages]
    if len(metres) != count or not math.isclose(math.fsum(metres), total, rel_tol=1e-9):
        raise click.ClickException(f"{topic} holds {len(metres):,} matches, not the {count:,} of brute force")
