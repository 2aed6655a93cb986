import shutil
import subprocess
import sys

import numpy as np
import pytest

from headrace.core.errors import ConfigError
from headrace.pipelines.state import store as store_module
from headrace.pipelines.state.bloom import BloomFilter, BloomProbes
from headrace.pipelines.state.changes import StateChanges, state_key
from headrace.pipelines.state.store import StateStore

DAY = 86_400_000


def keys(numbers):
    return [state_key(b"%d" % number) for number in numbers]


def filled(path, *batches):
    """Each batch is a time and the numbers of its keys."""
    store = StateStore(path)
    store.catch_up_from(range(0))
    for offset, (time, numbers) in enumerate(batches):
        store.apply(StateChanges(time, dict.fromkeys(keys(numbers), b"%d" % offset)), offset, DAY)
    return store


def test_the_hash_of_stored_keys_never_changes():
    assert state_key(b"").hex() == "99aa06d3014798d86001c324468d497f"


def test_the_journals_format_is_pinned():
    record = b"\x02\x93\x07\xc4\x10" + b"k" * 15 + b"\0" + b"\x91\xc4\x01v"
    changes = StateChanges(7, {b"k" * 15 + b"\0": b"v"})
    assert list(changes.pack()) == [record]
    assert (
        StateChanges.unpack(record, "journal")
        == StateChanges.unpack(b"\x01" + record[1:], "journal")
        == changes
    )
    with pytest.raises(ConfigError, match="upgrade Headrace"):
        StateChanges.unpack(b"\x03" + record[1:], "journal")


def test_big_changes_are_split_over_records_that_a_topic_takes():
    changes = StateChanges(1, dict.fromkeys(keys(range(3_000)), b"v" * 1_000))
    records = list(changes.pack())
    assert max(map(len, records)) < 2**20
    assert {
        k: v for record in records for k, v in StateChanges.unpack(record, "").values.items()
    } == changes.values


def test_a_filter_holds_all_it_was_given_and_few_others():
    bloom = BloomFilter.sized_for(20_000)
    bloom.add(BloomProbes(keys(range(20_000))))
    bloom = BloomFilter.load(bloom.dump())
    assert bloom.may_hold(BloomProbes(keys(range(20_000)))).all()
    assert np.mean(bloom.may_hold(BloomProbes(keys(range(20_000, 40_000))))) < 0.01


def test_the_newest_value_wins_as_segments_grow(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "_SMALLEST", 8)
    store = filled(tmp_path, *((1, range(n, n + 6)) for n in range(0, 200, 4)))
    assert len(list(tmp_path.iterdir())) in range(3, 6)
    assert store.get(keys(range(300))) == {state_key(b"%d" % n): b"%d" % min(49, n // 4) for n in range(202)}


def test_state_expires_by_segment_and_what_was_written_again_lives(tmp_path):
    store = filled(tmp_path, (0, [1, 2]), (DAY, [2, 3]))
    assert store.expired_offset(0) is None
    assert store.expired_offset(DAY) == 1
    store.drop_below(1)
    assert set(store.get(keys([1, 2, 3]))) == set(keys([2, 3]))


def test_a_store_opens_where_it_was_closed(tmp_path):
    filled(tmp_path, (0, [1]), (DAY, [2])).close()
    store = StateStore(tmp_path)
    assert store.catch_up_from(range(5)) == 2
    assert len(store.get(keys([1, 2]))) == 2


@pytest.mark.parametrize("journal", [range(3, 9), range(1)], ids=["behind its start", "beyond its end"])
def test_a_store_that_does_not_fit_the_journal_starts_anew(tmp_path, journal):
    filled(tmp_path, (0, [1]), (DAY, [2])).close()
    store = StateStore(tmp_path)
    assert store.catch_up_from(journal) == journal.start
    assert store.get(keys([1, 2])) == {}


@pytest.mark.parametrize(("lost", "resumes"), [(0, 0), (1, 1), (2, 2)])
@pytest.mark.parametrize("harm", [shutil.rmtree, lambda path: (path / "CURRENT").write_text("rubbish")])
def test_a_lost_or_damaged_segment_is_read_again(tmp_path, lost, resumes, harm):
    filled(tmp_path, (0, [0]), (DAY, [1]), (2 * DAY, [2])).close()
    harm(sorted(tmp_path.iterdir())[lost])
    store = StateStore(tmp_path)
    assert store.catch_up_from(range(3)) == resumes
    assert set(store.get(keys(range(3)))) == set(keys(range(resumes)))


def test_after_a_kill_the_filter_and_the_store_cover_the_offset_that_they_claim(tmp_path):
    script = """
import os, sys, pathlib, time
from headrace.pipelines.state import store
from tests.pipelines.state.test_store import filled
store._CHECKPOINT_KEYS = 5_000
held = filled(pathlib.Path(sys.argv[1]), *((1, range(n, n + 1_000)) for n in range(0, 62_000, 1_000)))
while not list(pathlib.Path(sys.argv[1]).glob("*/*.sst")):
    time.sleep(0.01)
time.sleep(0.3)
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path], check=False).returncode == -9
    store = StateStore(tmp_path)
    claimed = store.catch_up_from(range(62))
    assert claimed < 62
    assert len(store.get(keys(range(claimed * 1_000)))) == claimed * 1_000
