"""Who runs the job, and how each is set up and started."""

import shutil
import sys
from collections.abc import Mapping
from typing import NamedTuple

from benchmarks.bench import Lane
from benchmarks.gate.inputs import WORKSPACE, Input
from benchmarks.gate.orders import PARTITIONS
from benchmarks.gate.outputs import Tally, require_output
from benchmarks.jvm import jvm_peer
from benchmarks.programs import Command, headrace_command
from benchmarks.timing import Progress
from benchmarks.venvs import PEERS, python_for
from headrace.catalog.catalog import Catalog
from headrace.contracts.workspace import Workspace
from headrace.kafka.cluster import Cluster
from headrace.ops.apply.workspace import apply

WORKER = headrace_command("run")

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
    progress: Progress
    #: What each topic must hold afterwards.
    outputs: Mapping[str, Tally]

    def require_outputs(self, cluster: Cluster, title: str) -> None:
        for topic, expected in self.outputs.items():
            require_output(cluster, title, topic, expected)


def guarded(lane: Lane, source: Input) -> Job:
    return headrace(lane, source, _RATE_LIMIT, _TRANSITIONS)


def headrace(lane: Lane, source: Input, limits: str = "", rules: str = "") -> Job:
    write_workspace(lane, source, limits, rules)
    return applied(lane, source)


def write_workspace(lane: Lane, source: Input, settings: str = "", rules: str = "") -> None:
    shutil.copytree(WORKSPACE, lane.folder, dirs_exist_ok=True)
    with (lane.folder / "contracts" / "orders.odcs.yaml").open("a") as contract:
        contract.write(rules)
    lane.write_environment()
    with (lane.folder / "pipelines" / "orders.yaml").open("a") as pipeline:
        pipeline.write(f"topics: {{raw: {source.topic}}}\n{settings}{'input: json' * source.mix.json}")


def applied(lane: Lane, source: Input) -> Job:
    """Headrace, on the workspace in the lane's folder."""
    apply(Workspace(lane.folder), lane.env)
    return job_of(lane, source)


def job_of(lane: Lane, source: Input) -> Job:
    """Headrace, on the stream that has been applied in the lane."""
    manifest = Catalog(Cluster(lane.env)).get("orders")
    outputs = {manifest.topics.validated: source.accepted, manifest.topics.quarantine: source.quarantined}
    inbox = None if source.mix.keyed else manifest.topics.inbox
    return Job(
        WORKER, Progress(lane.env.prefix + manifest.group, source.topic, inbox, tuple(outputs)), outputs
    )


def copy(lane: Lane, source: Input) -> Job:
    group, outputs = f"{lane.env.prefix}copy", create_outputs(lane, copied=source.everything)
    program = [sys.executable, PEERS / "transactional_copy.py", lane.env.bootstrap, group]
    return Job([*program, source.topic, *outputs], Progress(group, source.topic), outputs)


def kafka_streams(lane: Lane, source: Input) -> Job:
    return _peer(lane, source, jvm_peer("StreamsGate", "kafka-streams"))


def flink(lane: Lane, source: Input) -> Job:
    return _peer(lane, source, jvm_peer("FlinkGate", "flink"))


def quix(lane: Lane, source: Input) -> Job:
    program = [python_for("quix"), PEERS / "quix_gate.py", "json" if source.mix.json else "avro"]
    commit_every = source.everything.count // 8  # Few commits suit it; these are enough to time it by.
    return _peer(lane, source, program, commit_every)


def faust(lane: Lane, source: Input) -> Job:
    return _peer(lane, source, [python_for("faust"), PEERS / "faust_gate.py"], PARTITIONS)


def _peer(lane: Lane, source: Input, program: Command, *own: int) -> Job:
    env, group = lane.env, f"{lane.env.prefix}peer"
    outputs = create_outputs(lane, validated=source.accepted, quarantine=source.quarantined)
    command = [*program, env.bootstrap, env.registry.url, group, *map(str, own), source.topic, *outputs]
    return Job(command, Progress(group, source.topic), outputs)


def create_outputs(lane: Lane, **expected: Tally) -> dict[str, Tally]:
    outputs = {lane.env.prefix + name: tally for name, tally in expected.items()}
    Cluster(lane.env).ensure([(topic, PARTITIONS, {}) for topic in outputs])
    return outputs
