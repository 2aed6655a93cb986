"""Who runs the job, and how each is set up and started."""

import shutil
import sys
from collections.abc import Callable, Mapping
from typing import NamedTuple

from benchmarks.bench import Lane
from benchmarks.gate.orders import PARTITIONS, WORKSPACE, Input
from benchmarks.gate.outputs import Tally
from benchmarks.programs import Command, running
from benchmarks.venvs import PEERS, python_for
from headrace.client.catalog import Catalog
from headrace.cluster import Cluster

# Nearly every record of a batch has a bucket of its own, and every accepted one makes a move. An order may
# skip a step, as it must where that step was quarantined, so the outputs are those of the plain gate.
_RATE_LIMIT = "rateLimits: [{per: customer_id, limit: 100, window: 1m}]\n"
_TRANSITIONS = """\
      - id: order_life
        type: custom
        engine: headrace
        implementation:
          transitions:
            field: status
            first: [CREATED, PAID]
            moves: {CREATED: [PAID, SHIPPED], PAID: [SHIPPED]}
"""


class Job(NamedTuple):
    command: Command
    #: The consumer group whose offsets show its progress.
    group: str
    #: What each topic must hold afterwards.
    outputs: Mapping[str, Tally]


class Contender(NamedTuple):
    title: str
    prepare: Callable[[Lane, Input], Job]
    #: A slow one gets only this much of the input. Its state is then smaller, which is in its favour.
    most_records: int | None = None


def _guarded(lane: Lane, source: Input) -> Job:
    return _headrace(lane, source, _RATE_LIMIT, _TRANSITIONS)


def _headrace(lane: Lane, source: Input, limits: str = "", rules: str = "") -> Job:
    shutil.copytree(WORKSPACE, lane.folder, dirs_exist_ok=True)
    with (lane.folder / "contracts" / "orders.odcs.yaml").open("a") as contract:
        contract.write(rules)
    lane.write_environment()
    with (lane.folder / "pipelines" / "orders.yaml").open("a") as pipeline:
        pipeline.write(f"topics: {{raw: {source.topic}}}\n{limits}")
    headrace = [sys.executable, "-m", "headrace"]
    with running([*headrace, "apply", "--env", "bench"], lane.folder) as applying:
        applying.finish()
    manifest = Catalog(Cluster(lane.env)).get("orders")
    outputs = {manifest.topics.validated: source.accepted, manifest.topics.quarantine: source.quarantined}
    return Job([*headrace, "run", "--env", "bench"], lane.env.prefix + manifest.group, outputs)


def _copy(lane: Lane, source: Input) -> Job:
    group, outputs = f"{lane.env.prefix}copy", _create(lane, copied=source.everything)
    program = [sys.executable, PEERS / "transactional_copy.py"]
    return Job([*program, lane.env.bootstrap, group, source.topic, *outputs], group, outputs)


def _quix(lane: Lane, source: Input) -> Job:
    env, group = lane.env, f"{lane.env.prefix}quix"
    outputs = _create(lane, validated=source.accepted, quarantine=source.quarantined)
    program = [python_for("quix"), PEERS / "quix_gate.py", env.bootstrap, env.registry.url]
    commit_every = source.everything.count // 8  # Few commits suit it; these are enough to time it by.
    return Job([*program, group, str(commit_every), source.topic, *outputs], group, outputs)


def _create(lane: Lane, **expected: Tally) -> dict[str, Tally]:
    outputs = {lane.env.prefix + name: tally for name, tally in expected.items()}
    Cluster(lane.env).create((topic, PARTITIONS, {}) for topic in outputs)
    return outputs


CONTENDERS = {
    "copy": Contender("Transactional copy, no work", _copy),
    "headrace": Contender("Headrace", _headrace),
    "guarded": Contender("Headrace, with a rate limit and transitions", _guarded),
    "quix": Contender("Quix Streams 3.28", _quix, most_records=400_000),
}
