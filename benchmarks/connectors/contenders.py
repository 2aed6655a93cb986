"""Who walks the API. Each is timed from the API's first request until its last item is safe or counted."""

import json
import shutil
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from click import ClickException

from benchmarks.bench import Lane
from benchmarks.connectors.api import PAGE, Orders
from benchmarks.gate.inputs import WORKSPACE
from benchmarks.programs import Program, running
from benchmarks.timing import Timing
from benchmarks.venvs import PEERS, python_for
from headrace.connectors.runtime.cursor_store import CursorStore
from headrace.kafka.cluster import Cluster

_POLL_SECONDS = 0.05
_PATIENCE = 600

_CONNECTOR = """\
stream: orders
url: {url}/orders
items: orders
id: event_id
paging: {{style: token, path: next, param: after}}
"""


class Contender(NamedTuple):
    title: str
    walk: Callable[[Lane, Orders], Timing]


def _headrace(lane: Lane, api: Orders) -> Timing:
    shutil.copytree(WORKSPACE, lane.folder, dirs_exist_ok=True)
    lane.write_environment()
    (lane.folder / "connectors").mkdir()
    (lane.folder / "connectors" / "shop.yaml").write_text(_CONNECTOR.format(url=api.url))
    headrace, store = [sys.executable, "-m", "headrace"], CursorStore(Cluster(lane.env), "shop")
    with running([*headrace, "apply", "--env", "bench"], lane.folder) as applying:
        applying.finish()

    def ended() -> float | None:
        committed = store.committed(wait=False)
        cursor = committed and json.loads(committed.metadata)["cursor"]
        return time.time() if cursor and cursor["passes"] else None

    with running([*headrace, "run", "--only", "connectors", "--env", "bench"], lane.folder) as program:
        timing = _follow(program, api, ended)
    raw = store.cluster.topic(f"{lane.env.prefix}orders.raw")
    keys = [message.key() for message in store.cluster.read(store.cluster.spans(raw.partitions))]
    _require_all("Headrace", api, len(keys), len(set(keys)))
    return timing


def _dlt(lane: Lane, api: Orders) -> Timing:
    done = lane.folder / "done"
    with running([python_for("dlt"), PEERS / "dlt_rest.py", api.url], lane.folder) as program:
        timing = _follow(program, api, lambda: float(done.read_text().split()[1]) if done.exists() else None)
    _require_all("dlt", api, int(done.read_text().split()[0]))
    return timing


def _follow(program: Program, api: Orders, ended: Callable[[], float | None]) -> Timing:
    peak, deadline = 0, time.monotonic() + _PATIENCE
    while (end := ended()) is None:
        if time.monotonic() > deadline:
            raise program.failure(f"did not finish in {_PATIENCE} s")
        time.sleep(_POLL_SECONDS)
        peak = max(peak, program.resident_bytes())
    return Timing(api.pages * PAGE / (end - api.began), peak)


def _require_all(who: str, api: Orders, *counts: int) -> None:
    if set(counts) != {api.pages * PAGE}:
        raise ClickException(f"{who} gave {counts[0]:,} items, and not each of {api.pages * PAGE:,} once")


CONTENDERS = {
    "headrace": Contender("Headrace, committed to Kafka", _headrace),
    "dlt": Contender("dlt 1.31, storing nothing", _dlt),
}
