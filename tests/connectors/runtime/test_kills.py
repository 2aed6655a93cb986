import json
import multiprocessing
import signal

import pytest

from headrace.connectors.runtime.handle import open_connector
from tests.connectors.deployed import apply, delete_group, fetch, write_file
from tests.connectors.runtime import killed_worker
from tests.events import write_stream

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["pytest", "headrace.ops.worker.run", "headrace.ops.apply.workspace"])


@pytest.mark.parametrize("quake_api", ["datasette-token", "django-cursor"], indirect=True)
def test_every_quake_is_one_raw_record_through_twenty_kills_and_deleted_offsets(
    shared, deployment, quake_api
):
    write_stream(deployment.root, "quakes")
    write_file(deployment.root, "usgs", quake_api.yaml)
    apply(deployment)
    handle, reached = open_connector(deployment.workspace, deployment.catalog, "usgs"), []
    for life, point in enumerate(killed_worker.POINTS * 4):
        worker = FORKS.Process(
            target=killed_worker.run_until_killed, args=(deployment.root, *point), daemon=True
        )
        worker.start()
        worker.join()
        assert worker.exitcode == -signal.SIGKILL
        cursor = handle.store.latest(handle.raw_topic().id, wait=False).state.cursor
        reached.append(cursor.items if cursor else 0)
        if life == 8:
            delete_group(deployment, handle)
    assert reached == sorted(reached)
    assert 0 < reached[8] < reached[-1] < 1_707
    fetch(deployment)
    records = [json.loads(message.value()) for message in deployment.read("raw", "quakes")]
    assert len(records) == 1_707
    assert {one["id"]: one for one in records} == {one["id"]: one for one in quake_api.rows}
