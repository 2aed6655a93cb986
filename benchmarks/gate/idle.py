"""One worker with 50 streams, each of which has had a few records and now has none."""

import shutil
import time
from collections.abc import Callable

from benchmarks.bench import Bench, Lane, Options
from benchmarks.gate.contenders import WORKER
from benchmarks.gate.inputs import WORKSPACE, plan, send
from benchmarks.gate.outputs import require_output
from benchmarks.programs import Program, cpu_seconds, running
from benchmarks.report import mebibytes, print_table, verdict
from benchmarks.timing import Progress, commits
from headrace.catalog.catalog import Catalog
from headrace.catalog.health import health_topic
from headrace.catalog.manifest import Manifest
from headrace.contracts.workspace import Workspace
from headrace.kafka.cluster import Cluster
from headrace.kafka.latest import LatestByKey
from headrace.ops.apply.workspace import apply

CONTENDERS = ("headrace",)
STREAMS = 50
RECORDS = 400
#: Of each run. The runs follow one another, and their mean counts, since some chores come twice a minute.
SECONDS = 10
MOST_SHARE = 0.1
MOST_BYTES = 2**30

_SETTLE_SECONDS = 5
_PATIENCE = 120


def run(bench: Bench, options: Options) -> bool:
    with bench.lane() as lane:
        source, sent = plan(lane.env, RECORDS)
        manifests = _applied(lane)
        send(lane.env, sent, *(one.topics.raw for one in manifests))
        with running(WORKER, lane.folder) as program:
            for one in manifests:
                list(
                    commits(
                        program, bench, Progress(lane.env.prefix + one.group, one.topics.raw), range(RECORDS)
                    )
                )
            _await_monitor(program, Cluster(lane.env))
            time.sleep(_SETTLE_SECONDS)
            used = _watch(program, lambda: cpu_seconds(bench.broker), options.runs * SECONDS)
        for one in manifests:
            require_output(bench.cluster, "Headrace", one.topics.validated, source.accepted)
    print_table(
        {"Process": name, "Share of a core": f"{share:.1%}", "MiB": mebibytes(size) if size else ""}
        for name, (share, size) in used.items()
    )
    share, size = used["Worker and monitor"]
    verdicts = [
        verdict(f"under {MOST_SHARE:.0%} of a core", f"{share:.1%}", share < MOST_SHARE),
        verdict(f"under {mebibytes(MOST_BYTES)} MiB", mebibytes(size), size < MOST_BYTES),
    ]
    return all(verdicts)


def _applied(lane: Lane) -> list[Manifest]:
    shutil.copytree(WORKSPACE, lane.folder, dirs_exist_ok=True)
    lane.write_environment()
    pipeline, names = lane.folder / "pipelines" / "orders.yaml", [f"orders{n}" for n in range(STREAMS)]
    for name in names:
        shutil.copy(pipeline, pipeline.with_stem(name))
    pipeline.unlink()
    apply(Workspace(lane.folder), lane.env)
    return list(map(Catalog(Cluster(lane.env)).get, names))


def _await_monitor(program: Program, cluster: Cluster) -> None:
    health = LatestByKey(cluster, health_topic(cluster), wait=False)
    deadline = time.monotonic() + _PATIENCE
    while len(health.snapshot()) < STREAMS:
        if time.monotonic() > deadline:
            raise program.failure("has a monitor that is silent about some streams")
        time.sleep(1)


def _watch(program: Program, broker: Callable[[], float], seconds: float) -> dict[str, tuple[float, int]]:
    def use() -> dict[str, tuple[float, int]]:
        own, whole = program.own_use(), (program.cpu_seconds(), program.resident_bytes())
        monitor = whole[0] - own[0], whole[1] - own[1]
        return {"Worker": own, "Monitor": monitor, "Worker and monitor": whole, "Broker": (broker(), 0)}

    before = use()
    time.sleep(seconds)
    return {name: ((spent - before[name][0]) / seconds, size) for name, (spent, size) in use().items()}
