import json
import multiprocessing
import signal

import pytest

from headrace.ops.connectors import open_feed
from tests.connectors import victim
from tests.connectors.feeds import apply, delete_group, fetch, write_file
from tests.events import write_stream

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["pytest", "headrace.ops.run", "headrace.ops.apply"])


@pytest.mark.parametrize("quake_api", ["datasette-token", "django-cursor"], indirect=True)
def test_every_quake_is_one_raw_record_through_twenty_kills_and_deleted_offsets(shared, site, quake_api):
    write_stream(site.root, "quakes")
    write_file(site.root, "usgs", quake_api.yaml)
    apply(site)
    feed, reached = open_feed(site.workspace, site.catalog, "usgs"), []
    for life, point in enumerate(victim.POINTS * 4):
        worker = FORKS.Process(target=victim.live, args=(site.root, *point), daemon=True)
        worker.start()
        worker.join()
        assert worker.exitcode == -signal.SIGKILL
        cursor = feed.store.latest(feed.raw_topic().id, wait=False).saved.cursor
        reached.append(cursor.items if cursor else 0)
        if life == 8:
            delete_group(site, feed)
    assert reached == sorted(reached)
    assert 0 < reached[8] < reached[-1] < 1_707
    fetch(site)
    records = [json.loads(message.value()) for message in site.read("raw", "quakes")]
    assert len(records) == 1_707
    assert {one["id"]: one for one in records} == {one["id"]: one for one in quake_api.rows}
