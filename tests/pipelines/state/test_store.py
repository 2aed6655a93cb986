import os
import random
import resource
import shutil
import subprocess
import sys
import threading

import msgspec
import psutil
import pytest

from headrace.core.disk import DiskUnwritable, StateCorrupted
from headrace.core.errors import ConfigError
from headrace.pipelines.state import runs
from headrace.pipelines.state import store as store_module
from headrace.pipelines.state.changes import StateChanges, StateTransaction, state_key
from headrace.pipelines.state.entries import Entries
from headrace.pipelines.state.runs import StateMemory
from headrace.pipelines.state.store import StateStore

DAY = 86_400_000


def keys(numbers):
    return [state_key(b"%d" % number) for number in numbers]


def changes_of(time, values):
    return StateChanges(time, Entries.of_mapping(values))


def filled(path, *batches, memory=None):
    """Each batch is a time and the numbers of its keys."""
    store = StateStore(path, memory)
    store.catch_up_from(range(0))
    for offset, (time, numbers) in enumerate(batches):
        store.apply(changes_of(time, dict.fromkeys(keys(numbers), b"%d" % offset)), offset, DAY)
    return store


def settle(store):
    """Flushes, and waits until no merge is due."""
    store.flush()
    store.flush()
    store._tend()
    while store._merging:
        store._merging.result()
        store._tend()
    return store


def test_the_hash_of_stored_keys_never_changes():
    assert state_key(b"").hex() == "99aa06d3014798d86001c324468d497f"


def test_the_journals_format_is_pinned():
    record = b"\x02\x93\x07\xc4\x10" + b"k" * 15 + b"\0" + b"\x91\xc4\x01v"
    values = {b"k" * 15 + b"\0": b"v"}
    assert list(changes_of(7, values).pack()) == [record]
    for version in b"\x01", b"\x02":
        changes = StateChanges.unpack(version + record[1:], "journal")
        assert (changes.time, changes.entries.as_dict()) == (7, values)
    with pytest.raises(ConfigError, match="upgrade Headrace"):
        StateChanges.unpack(b"\x03" + record[1:], "journal")


@pytest.mark.parametrize(
    "sizes", [[0], [255, 256], [65_535, 65_536], range(15), range(16), [24] * 9_000], ids=lambda one: len(one)
)
def test_a_journal_record_is_what_the_library_would_write(sizes):
    values = dict(zip(keys(range(len(sizes))), map(random.Random(1).randbytes, sizes), strict=True))
    expected = b"\x02" + msgspec.msgpack.encode((5, b"".join(values), list(values.values())))
    assert list(changes_of(5, values).pack()) == [expected]


def test_big_changes_are_split_over_records_that_a_topic_takes():
    values, found = dict.fromkeys(keys(range(3_000)), b"v" * 1_000), {}
    for record in changes_of(1, values).pack():
        assert len(record) < 2**20
        found |= StateChanges.unpack(record, "").entries.as_dict()
    assert found == values


def test_a_transaction_reads_and_undoes_both_kinds_of_write():
    a, b, c = keys(range(3))
    state = StateTransaction(lambda _: {a: b"stored"})
    state.insert(Entries.of_mapping({b: b"inserted"}))
    undo = state.checkpoint()
    state.insert(Entries.of_mapping({c: b""}))
    state.changes[b] = b"changed"
    assert state.read([a, b, c]) == {a: b"stored", b: b"changed", c: b""}
    assert state.written().as_dict() == {b: b"changed", c: b""}
    undo()
    assert state.written().as_dict() == {b: b"inserted"}
    state.clear()
    assert not state.written()


@pytest.mark.parametrize("seed", range(6))
def test_a_store_is_a_dictionary_through_flushes_merges_and_restarts(tmp_path, monkeypatch, seed):
    """Some keys share a half or lie at the ends of the order, and some values are larger than any buffer."""
    monkeypatch.setattr(store_module, "_BUFFER_BYTES", 20_000)
    monkeypatch.setattr(store_module, "_FINAL_BYTES", 2**21)
    monkeypatch.setattr(runs, "_MERGE_BYTES", 30_000)
    draw, memory, model = random.Random(seed), StateMemory(0, 100 if seed % 2 else 2**20), {}
    halves = [n.to_bytes(8, "little", signed=True) for n in (-(2**63), -1, 0, 1, 2**63 - 1)]
    pool = keys(range(2_000)) + [a + b for a in halves for b in halves + [k[:8] for k in keys(range(100))]]
    store = filled(tmp_path, memory=memory)
    for offset in range(120):
        sizes = draw.choices([0, 1, 8, 24, 255, 300, 5_000, 300_000], [9, 9, 9, 200, 5, 5, 1, 0.02], k=200)
        values = {draw.choice(pool): draw.randbytes(size) for size in sizes[: draw.choice([1, 10, 200])]}
        store.apply(changes_of(offset * DAY // 200, values), offset, DAY)
        model |= values
        if draw.random() < 0.05:
            store.close()
            store = StateStore(tmp_path, memory)
            assert store.catch_up_from(range(offset + 1)) == offset + 1
        asked = draw.choices(pool, k=draw.choice([0, 1, 300]))
        assert store.get(asked) == {key: model[key] for key in asked if key in model}
    assert settle(store).get(pool) == model


def test_a_filter_holds_all_it_was_given_and_spares_most_reads(tmp_path):
    store = settle(filled(tmp_path, (0, range(20_000))))
    assert len(store.get(keys(range(20_000)))) == 20_000
    os.truncate(next(tmp_path.iterdir()), 0)
    reads = 0
    for key in keys(range(20_000, 25_000)):
        try:
            store.get([key])
        except StateCorrupted:
            reads += 1
    assert 0 < reads < 50


def test_indexes_keep_to_their_room_and_give_it_back(tmp_path, caplog):
    memory = StateMemory(0, 10_000)
    stores = [settle(filled(tmp_path / str(n), (0, range(4_000)), memory=memory)) for n in range(30)]
    assert 9_000 < memory.used_bytes <= 10_000
    assert caplog.text.count("outgrown its Bloom filters") == 1
    for store in stores:
        assert len(store.get(keys(range(3_900, 4_100)))) == 100
        store.close()
    assert memory.used_bytes == 0


def test_no_filter_is_halved_twice_while_halving_others_once_would_do(tmp_path):
    memory = StateMemory(0, 100_000)
    stores = [
        settle(filled(tmp_path / str(n), (0, range(count)), memory=memory))
        for n, count in enumerate([30_000] + [6_000] * 6)
    ]
    assert 9 < max(run.count / len(run._bloom) for store in stores for run in store._layers) <= 10


def test_the_newest_value_wins_and_few_files_are_open_as_runs_are_merged(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "_BUFFER_BYTES", 1)
    store = settle(filled(tmp_path, *((1, range(n, n + 6)) for n in range(0, 200, 4))))
    assert store.get(keys(range(300))) == {state_key(b"%d" % n): b"%d" % min(49, n // 4) for n in range(202)}
    opened = [one for one in psutil.Process().open_files() if one.path.startswith(str(tmp_path))]
    assert len(opened) == len(list(tmp_path.iterdir())) < 10


def test_the_runs_of_a_past_segment_become_one_that_expires_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "_BUFFER_BYTES", 1)
    store = settle(filled(tmp_path, (0, [0]), (1, [1]), (DAY, [2]), (DAY + 1, [3])))
    assert len(list(tmp_path.iterdir())) == 3
    store.drop_below(store.expired_offset(DAY))
    assert len(list(tmp_path.iterdir())) == 2
    assert set(store.get(keys(range(4)))) == set(keys([2, 3]))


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
@pytest.mark.parametrize(
    "harm",
    [
        os.unlink,
        lambda path: path.write_text("rubbish"),
        lambda path: os.truncate(path, path.stat().st_size - 8),
        lambda path: path.write_bytes(bytes(path.stat().st_size)),
    ],
)
def test_a_lost_or_damaged_segment_is_read_again(tmp_path, lost, resumes, harm):
    filled(tmp_path, (0, [0]), (DAY, [1]), (2 * DAY, [2])).close()
    harm(sorted(tmp_path.iterdir())[lost])
    store = StateStore(tmp_path)
    assert store.catch_up_from(range(3)) == resumes
    assert set(store.get(keys(range(3)))) == set(keys(range(resumes)))


def test_no_flipped_bit_in_a_run_goes_unnoticed(tmp_path):
    filled(tmp_path, (0, range(3))).close()
    (path,) = tmp_path.iterdir()
    sound = path.read_bytes()
    for at in range(len(sound)):
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 1 << at % 7]) + sound[at + 1 :])
        if (store := StateStore(tmp_path)).catch_up_from(range(1)):
            with pytest.raises(StateCorrupted, match="checksum"):
                store.get(keys([0]))


def test_a_merge_does_not_pass_damage_on(tmp_path):
    filled(tmp_path, (0, [0])).close()
    with next(tmp_path.iterdir()).open("r+b") as file:
        file.write(b"rubbish")
    store = StateStore(tmp_path)
    with pytest.raises(StateCorrupted, match="checksum"):
        for offset, time in (1, 1), (2, DAY):
            store.apply(changes_of(time, {state_key(b"new"): b""}), offset, DAY)
            settle(store)


def test_a_crash_between_a_merge_and_the_deletion_of_its_inputs_leaves_the_merged_run(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "_BUFFER_BYTES", 1)
    with monkeypatch.context() as patch:
        patch.setattr(type(tmp_path), "unlink", lambda *_, **__: None)
        settle(filled(tmp_path, (0, [0]), (1, [0, 1]), (DAY, [2]))).close()
    assert len(list(tmp_path.iterdir())) == 4
    store = StateStore(tmp_path)
    assert (store.catch_up_from(range(3)), len(list(tmp_path.iterdir()))) == (3, 2)
    assert store.get(keys(range(3))) == dict(zip(keys(range(3)), [b"1", b"1", b"2"], strict=True))


def test_what_expires_during_a_merge_stays_gone(tmp_path, monkeypatch):
    began = threading.Event()

    def endless(inputs):
        began.set()
        while True:
            yield Entries.of_mapping({})

    monkeypatch.setattr(store_module, "_BUFFER_BYTES", 1)
    monkeypatch.setattr(store_module, "merged", endless)
    store = filled(tmp_path, (0, [0]), (1, [1]), (DAY, [2]))
    assert began.wait(30)
    store.drop_below(1)
    assert set(store.get(keys(range(3)))) == set(keys([1, 2]))
    store.close()
    assert set(StateStore(tmp_path).get(keys(range(3)))) == set(keys([1, 2]))


def test_a_flush_that_finds_no_room_says_so_and_leaves_the_rest(tmp_path):
    store, limits = settle(filled(tmp_path, (0, [0]))), resource.getrlimit(resource.RLIMIT_FSIZE)
    store.apply(changes_of(0, {state_key(b"large"): bytes(2**23)}), 1, DAY)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    try:
        with pytest.raises(DiskUnwritable, match="full"):
            settle(store)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert store.needed_bytes > 2**23
    store.close()
    assert len(list(tmp_path.iterdir())) == StateStore(tmp_path).catch_up_from(range(2)) == 1


def test_a_store_in_an_older_layout_is_built_again(tmp_path):
    (old := tmp_path / f"{0:020}").mkdir()
    (old / "CURRENT").write_text("MANIFEST-000005")
    assert StateStore(tmp_path).catch_up_from(range(5)) == 0
    assert not list(tmp_path.iterdir())


def test_after_a_kill_the_filter_and_the_store_cover_the_offset_that_they_claim(tmp_path):
    script = """
import os, sys, pathlib
from headrace.pipelines.state import store
from tests.pipelines.state.test_store import filled
store._BUFFER_BYTES = 200_000
held = filled(pathlib.Path(sys.argv[1]), *((1, range(n, n + 1_000)) for n in range(0, 62_000, 1_000)))
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path], check=False).returncode == -9
    store = StateStore(tmp_path)
    claimed = store.catch_up_from(range(62))
    assert 0 < claimed < 62
    assert len(store.get(keys(range(claimed * 1_000)))) == claimed * 1_000


def test_a_run_that_was_not_synced_does_not_take_the_place_of_its_inputs(tmp_path, monkeypatch):
    """A power loss may keep the end of such a file, with its index, and lose the entries."""
    live, left = tmp_path / "live", tmp_path / "left"
    store = filled(live)
    for offset, time in enumerate([0, 1, DAY]):
        settle(store).apply(changes_of(time, dict.fromkeys(keys([offset]), b"v")), offset, DAY)
        if offset == 1:
            settle(store)
            synced = {path.name for path in live.iterdir()}
            monkeypatch.setattr(os, "fsync", lambda _: left.exists() or shutil.copytree(live, left))
    store._merging.result()
    store.close()
    (torn,) = (path for path in left.iterdir() if path.name not in synced)
    torn.write_bytes(bytes(32) + torn.read_bytes()[32:])
    store = StateStore(left)
    assert store.catch_up_from(range(3)) == len(store.get(keys(range(3)))) == 2
    assert not torn.exists()


def test_a_run_stays_readable_while_the_interpreter_exits(tmp_path):
    """A job's thread may still read then, and would take a closed file for damage and wipe the store."""
    script = """
import atexit, sys, pathlib
atexit.register(lambda: print(len(store.get(keys([0])))))
from tests.pipelines.state.test_store import filled, keys, settle
store = settle(filled(pathlib.Path(sys.argv[1]), (0, [0])))
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path]) == b"1\n"
