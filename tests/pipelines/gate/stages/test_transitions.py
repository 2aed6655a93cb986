"""Transitions, and rules on arrival, with no broker."""

import json
import shutil
from dataclasses import replace
from datetime import UTC, datetime
from itertools import accumulate
from operator import itemgetter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec import structs

from headrace.catalog.manifest import StreamTopics
from headrace.contracts.workspace import Workspace
from headrace.core.errors import ConfigError
from headrace.pipelines.state.changes import StateChanges, StateTransaction
from headrace.pipelines.state.store import StateStore
from tests.events import event, rules_of, write_stream
from tests.gate_driver import NOW, GateDriver

HOME = "partitioned: true"
LIFETIME = 10_000
MOVES = {None: ["NEW"], "NEW": ["PAID", "NEW"], "PAID": ["SENT"]}


def rule(implementation, severity="error"):
    return (
        f"      - {{type: custom, engine: headrace, severity: {severity}, implementation: {implementation}}}"
    )


def life(severity="error"):
    moves = "{NEW: [PAID, NEW], PAID: SENT}"
    return rule(f"{{transitions: {{field: note, first: [NEW], moves: {moves}, lifetime: 10s}}}}", severity)


def step(id, state, account="a", **fields):
    return event(id, account=account, note=state, **fields)


def messages(driver):
    return [json.loads(dict(one.headers)["headrace.violations"])[0]["message"] for one in driver.quarantine]


def test_a_skipped_state_is_quarantined_with_both_states_and_may_come_again(tmp_path):
    driver = GateDriver(tmp_path, account=HOME, more=life())
    driver.send(step(1, "NEW"), step(3, "SENT"), step(2, "PAID"), step(2, "PAID"), step(3, "SENT")).drain()
    assert driver.outcome_counts == (5, 3, 1, 1)
    assert rules_of(driver.quarantine[0].headers) == [("transitions", "note")]
    assert messages(driver) == ["the move from NEW to SENT is not allowed"]


def test_a_personal_state_is_not_shown(tmp_path):
    driver = GateDriver(tmp_path, account=HOME, note="tags: [pii]", more=life())
    driver.send(step(0, "PAID"), step(1, "NEW"), step(3, "SENT")).drain()
    assert messages(driver) == ["the value may not come first", "the move is not allowed"]


def test_under_a_warning_the_record_passes_and_the_state_moves(tmp_path):
    driver = (
        GateDriver(tmp_path, account=HOME, more=life("warning"))
        .send(step(1, "PAID"), step(2, "SENT"))
        .drain()
    )
    assert [dict(one.headers).get("headrace.degraded") for one in driver.validated] == [b"transitions", None]


@pytest.mark.parametrize("id", ["", "primaryKey: true"])
def test_a_tombstone_clears_the_state(tmp_path, id):
    driver = GateDriver(
        tmp_path, "tombstones: pass" + ("\ndedupe: {updates: accept}" if id else ""), id=id, more=life()
    )
    driver.send(step(1, "NEW"), step(1, "PAID"), None, step(1, "SENT"), step(1, "NEW"), key=b"1").drain()
    assert [one and one["note"] for one in driver.accepted] == ["NEW", "PAID", None, "NEW"]


@pytest.mark.parametrize("id", ["", "primaryKey: true"])
def test_a_record_needs_a_home_key_that_others_can_share(tmp_path, id):
    driver = GateDriver(tmp_path, id=id, more=life()).send(step(1, "NEW"))
    driver.send(step(2, "NEW"), step(3, "PAID"), key=b"order").drain()
    assert [rules_of(one.headers) for one in driver.quarantine] == [[("home_key", "")]]
    assert driver.outcome_counts == (3, 2, 1, 0)
    warned = GateDriver(tmp_path, id=id, more=life("warning")).send(step(1, "NEW"), partition=2).drain()
    assert dict(warned.validated[0].headers)["headrace.degraded"] == b"home_key"


def test_a_home_key_that_no_two_records_can_share_is_refused_at_load(tmp_path):
    with pytest.raises(ConfigError, match=r"events.yaml:1: the home key is the primary key"):
        GateDriver(tmp_path, id=f"primaryKey: true, {HOME}", more=life())


def test_transitions_fix_the_home_key_and_keep_state_for_their_lifetime(tmp_path):
    gate = GateDriver(tmp_path, id="", account=HOME, more=life()).gate
    write_stream(tmp_path, id=HOME, more=life())
    manifest = structs.replace(gate.manifest, topics=StreamTopics.of(gate.stream, ""))
    with pytest.raises(ConfigError, match="fixed the partitioned field as account"):
        manifest.require_fixed_parts(Workspace(tmp_path).stream("events"), "")
    assert (
        GateDriver(tmp_path, "dedupe: {window: 1s}", account=HOME, more=life()).gate.stream.lifetime_ms
        == LIFETIME
    )


def test_lateness_is_validated_against_first_arrival_also_at_home(tmp_path):
    driver = GateDriver(tmp_path)
    contract = tmp_path / "contracts/events.odcs.yaml"
    text = contract.read_text().replace("note, logicalType: string", "note, logicalType: timestamp")
    contract.write_text(text + rule("{arrival: {field: note, maxAge: 1h, maxAhead: 1m}}"))
    driver.gate = replace(driver.gate, stream=Workspace(tmp_path).stream("events"))
    arrived = NOW - 86_400_000
    for n, shift in enumerate([-3_601, 61, *range(-3_600, 61, 366)]):
        driver.send(
            event(n, note=datetime.fromtimestamp(arrived // 1000 + shift, UTC).isoformat()), at=arrived
        )
    assert driver.drain().outcome_counts == (13, 11, 2, 0)
    assert [text.partition(" is ")[2] for text in messages(driver)] == [
        "more than 1h before the record's arrival",
        "more than 1m after the record's arrival",
    ]


class DiskGateDriver(GateDriver):
    """State goes through journal records into real stores, and expires as in a worker."""

    def begin(self, folder):
        self.clear()
        self.folder, self.stores = folder, {}
        self.journals, self.starts = {slot: [] for slot in range(4)}, [0] * 4
        self.restart(lose_disk=True)

    def close(self):
        for store in self.stores.values():
            store.close()

    def restart(self, lose_disk):
        self.close()
        if lose_disk:
            shutil.rmtree(self.folder, ignore_errors=True)
        for slot, journal in self.journals.items():
            self.stores[slot] = StateStore(self.folder / str(slot))
            self._apply(slot, self.stores[slot].catch_up_from(range(self.starts[slot], len(journal))))

    def expire(self, settled):
        for slot, store in self.stores.items():
            if offset := store.expired_offset(settled - self.gate.stream.lifetime_ms):
                self.starts[slot] = offset
                store.drop_below(offset)

    def transactions(self):
        return {slot: StateTransaction(store.get) for slot, store in self.stores.items()}

    def keep(self, states):
        for slot, state in states.items():
            if written := state.written():
                first = len(self.journals[slot])
                self.journals[slot] += StateChanges(self.now, written).pack()
                self._apply(slot, first)

    def _apply(self, slot, first):
        for offset, record in enumerate(self.journals[slot][first:], first):
            self.stores[slot].apply(
                StateChanges.unpack(record, "journal"), offset, self.gate.stream.lifetime_ms
            )


def reference(timed, window):
    """The accepted records, and how many duplicates there were. With no window, there is no primary key."""
    states, seen, accepted, duplicates = {}, {}, [], 0
    for time, record in timed:
        home, state = record["account"], record["note"]
        opened, known = seen.get((home, record["id"]), (0, None))
        since, before = states.get(home, (0, None))
        if window and time - opened <= window:
            duplicates += known == state
        elif state is None or state in MOVES.get(before if time - since <= LIFETIME else None, ()):
            seen[home, record["id"]] = time, state
            states |= {home: (time, state)} if state else {}
            accepted.append((home, record["id"], state))
    return accepted, duplicates


RECORDS = st.builds(
    step,
    st.integers(0, 5),
    st.sampled_from(["NEW", "NEW", "PAID", "PAID", "SENT", "ODD", None]),
    st.sampled_from("aab"),
)
GAPS = st.sampled_from([0, 0, 1, 1, 3_000, LIFETIME, LIFETIME + 1])
TURNS = st.tuples(st.integers(1, 12), st.sampled_from(["go on", "go on", "crash", "restart", "lose disk"]))


@pytest.mark.parametrize("window", [None, 5_000])
def test_transitions_agree_with_a_model_across_batch_sizes_and_restarts(tmp_path, window):
    options = {"pipeline": "dedupe: {window: 5s}"} if window else {"id": ""}
    driver = DiskGateDriver(tmp_path, account=HOME, more=life(), **options)

    @settings(
        max_examples=30,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(st.tuples(GAPS, RECORDS), min_size=10, max_size=30), st.lists(TURNS, max_size=6))
    def agrees(records, turns):
        driver.begin(tmp_path / "state")
        times = list(accumulate((gap for gap, _ in records), initial=NOW))[1:]
        timed = [(time, record) for time, (_, record) in zip(times, records, strict=True)]
        for time, record in timed:
            driver.send(record, at=time)
        for most, then in turns:
            if driver.waiting:
                driver.now = max(
                    one.timestamp for q in driver.waiting for one in list(driver.queues[q])[:most]
                )
                driver.step(driver.waiting, most, commit=then != "crash")
                driver.expire(min((driver.queues[queue][0].timestamp for queue in driver.waiting), default=0))
            if then != "go on":
                driver.restart(lose_disk=then == "lose disk")
        driver.now = times[-1]
        driver.drain().close()
        accepted, duplicates = reference(timed, window)
        found = [(one["account"], one["id"], one["note"]) for one in driver.accepted]
        assert sorted(found, key=itemgetter(0)) == sorted(accepted, key=itemgetter(0))
        assert driver.outcome_counts == (
            len(timed),
            len(accepted),
            len(timed) - len(accepted) - duplicates,
            duplicates,
        )

    agrees()
