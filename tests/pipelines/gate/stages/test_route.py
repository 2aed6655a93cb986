import io
import json
import random
import uuid
from collections import Counter
from dataclasses import replace

import fastavro
import msgspec
import pytest
from confluent_kafka import murmur2
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.catalog.catalog import Catalog
from headrace.catalog.inferred_home import require_usable_home
from headrace.catalog.manifest import StreamKeys
from headrace.contracts.workspace import Workspace
from headrace.core.clock import now_ms
from headrace.core.errors import Blocked, ConfigError, Unreachable
from headrace.pipelines.gate.stages.route import HomeInference
from tests.events import event, rules_of, write_stream
from tests.gate_driver import GateDriver

FROM_PUBLISH = [("headrace.producer", b"headrace-publish")]
LIFE = """\
      - id: life
        type: custom
        engine: headrace
        implementation: {transitions: {field: note, moves: {NEW: [NEW, PAID]}}}"""


class Records:
    """The catalog as a dict, like the driver's state."""

    topic = "catalog"
    load = Catalog.load

    def __init__(self, driver):
        self._driver, self._records = driver, {}
        self.record = self._records.get

    def get(self, name):
        return self._driver.gate.manifest

    def update(self, key, change):
        if record := change():
            self._records[key] = msgspec.json.encode(record)


class InferringDriver(GateDriver):
    def __init__(self, root, pipeline="", **contract):
        self.root, self.files = root, (pipeline, contract)
        super().__init__(root, pipeline, **contract)

    def clear(self):
        super().clear()
        self.first = getattr(self, "first", self.gate)
        self.catalog, self.gate, self.now = Records(self), self.first, now_ms()
        self.restart()

    def restart(self):
        self.gate = replace(self.gate, inference=HomeInference(self.gate.stream, self.catalog))
        return self

    def send(self, *records, **options):
        return super().send(*records, **{"at": self.now, **options})

    def say(self, home):
        """What `apply` does with it."""
        pipeline, contract = self.files
        write_stream(self.root, pipeline=f"{pipeline}\nhome: {home}", **contract)
        stream, manifest = Workspace(self.root).stream("events"), self.gate.manifest
        require_usable_home(self.catalog, manifest, stream)
        manifest = msgspec.structs.replace(manifest, keys=manifest.keys.updated(stream))
        self.gate = replace(self.gate, stream=stream, manifest=manifest)
        return self.restart()

    def question(self):
        with pytest.raises(Blocked) as stop:
            self.drain()
        return str(stop.value)


def order(number, **fields):
    account = str(uuid.UUID(int=number % 3 * 7919 + 2**100))
    return event(f"e{number}", **{"amount": 1_000 + number % 3 * 4_099, "account": account, **fields})


def by_account(record):
    return record["account"].encode()


def framed(schema, value):
    payload = io.BytesIO()
    fastavro.schemaless_writer(payload, schema, value)
    return b"\0\0\0\0\x31" + payload.getvalue()


KEY_RECORD = {
    "type": "record",
    "name": "Key",
    "fields": [{"name": "account", "type": ["null", "string"]}, {"name": "amount", "type": "long"}],
}
KEYS = {
    "primary key": lambda one: one["id"].encode(),
    "another field": by_account,
    "digits": lambda one: b"%d" % one["amount"],
    "prefixed": lambda one: b"shop%d" % one["amount"],
    "joined": lambda one: f"{one['account']}:{one['amount']}".encode(),
    "Java long": lambda one: one["amount"].to_bytes(8),
    "Java int": lambda one: one["amount"].to_bytes(4),
    "little-endian": lambda one: one["amount"].to_bytes(8, "little"),
    "binary UUID": lambda one: uuid.UUID(one["account"]).bytes,
    "JSON": lambda one: json.dumps({"account": one["account"], "v": 2}).encode(),
    "framed JSON": lambda one: b"\0\0\0\0\7" + json.dumps(one["id"]).encode(),
    "Avro text": lambda one: framed("string", one["id"]),
    "Avro long": lambda one: framed("long", one["amount"]),
    "Avro record": lambda one: framed(KEY_RECORD, one),
    "Protobuf": lambda one: b"\0\0\0\0\7\0\x0a\x24" + one["account"].encode(),
    "a later Protobuf message": lambda one: b"\0\0\0\0\7\2\2\x0a\x24" + one["account"].encode(),
}


@pytest.mark.parametrize("kind", KEYS)
def test_a_key_from_the_record_keeps_its_order_and_a_retry_without_it_is_caught(tmp_path, kind):
    driver, key, records = InferringDriver(tmp_path), KEYS[kind], [order(number) for number in range(12)]
    for most in 1, 100:
        driver.clear()
        for record in records:
            driver.send(record, key=key(record), partition=1)
        driver.drain(most=most).restart().send(*records, partition=2).drain()
        assert driver.outcome_counts == (24, 12, 0, 12)
        for partition in range(4):
            assert [one.key for one in driver.validated if one.partition == partition] == [
                key(one) for one in records if murmur2(key(one), 4) == partition
            ]


def test_random_keys_stop_the_gate_before_anything_passes(tmp_path):
    driver, chance = InferringDriver(tmp_path), random.Random(1)
    for _ in range(15):
        noise = uuid.UUID(int=chance.getrandbits(128))
        for key in noise.bytes, str(noise).encode():
            driver.clear()
            question = driver.send(event(1), key=key, partition=2).question()
            assert driver.outcome_counts == (0, 0, 0, 0)
    assert all(words in question for words in ("raw:2:0", "`home: key`", "`home: primaryKey`"))
    assert str(noise) not in question


@pytest.mark.parametrize(("home", "outcome_counts"), [("primaryKey", (3, 1, 0, 2)), ("key", (3, 2, 0, 1))])
def test_either_answer_lets_the_stream_go_on(tmp_path, home, outcome_counts):
    driver = InferringDriver(tmp_path).send(order(1), order(1), key=b"x").send(order(1), key=b"y")
    driver.question()
    assert driver.say(home).drain().outcome_counts == outcome_counts


def test_a_keyed_retry_of_an_unkeyed_record_is_caught_in_its_batch_and_else_asks(tmp_path):
    driver = InferringDriver(tmp_path).send(order(1)).send(order(1), key=by_account(order(1)), partition=3)
    assert driver.drain().outcome_counts == (2, 1, 0, 1)
    driver.clear()
    driver.send(order(1)).drain().send(order(1), key=by_account(order(1)), partition=3)
    assert "raw:3:0 is not made from id" in driver.question()
    assert driver.say("primaryKey").drain().outcome_counts == (2, 1, 0, 1)


def test_what_was_accepted_under_another_field_is_still_known_after_the_answer(tmp_path):
    driver, records = InferringDriver(tmp_path), [order(number) for number in range(8)]
    for record in records:
        driver.send(record, key=by_account(record))
    driver.drain().send(*records, order(8), order(8), key=b"stray", partition=1).question()
    driver.say("primaryKey").send(order(0, note="other"), order(8, account="other")).drain()
    assert driver.outcome_counts == (20, 9, 2, 9)
    assert [(one.partition, one.headers) for one in driver.validated[8:]] == [
        (murmur2(b"e8", 4), [("headrace.contract", b"events@1.0.0")])
    ]
    driver.command(driver.quarantine[-1]).drain()
    assert rules_of(driver.quarantine[2].headers) == [("id_conflict", "id")]
    driver.now += 25 * 3_600_000
    before = driver.totals.counts["forwarded"]
    driver.send(order(9), partition=murmur2(b"e9", 4)).drain()
    assert (len(driver.validated), driver.totals.counts["forwarded"]) == (10, before)


def test_a_record_whose_old_and_new_home_are_one_passes_once_after_the_answer(tmp_path):
    driver = InferringDriver(tmp_path).send(order(1), key=by_account(order(1))).drain()
    driver.send(
        order(2, account=None), order(2, account=None), order(3, account="e3"), key=b"stray"
    ).question()
    assert driver.say("primaryKey").drain().outcome_counts == (4, 3, 0, 1)


def test_a_worker_that_has_not_read_the_new_home_waits_and_loses_nothing(tmp_path):
    driver = InferringDriver(tmp_path).send(order(1), key=by_account(order(1))).drain()
    driver.send(order(2), key=b"stray").question()
    outdated, home = driver.gate, murmur2(by_account(order(3)), 4)
    driver.say("primaryKey").drain().send(order(3), key=by_account(order(3)), partition=home).step(
        driver.waiting
    )
    current, driver.gate = driver.gate, outdated
    with pytest.raises(Unreachable, match="has yet to read it"):
        driver.drain()
    driver.gate = current
    assert driver.drain().outcome_counts == (3, 3, 0, 0)


def test_under_home_key_an_unkeyed_retry_still_finds_the_inferred_home(tmp_path):
    driver = InferringDriver(tmp_path).send(order(1), key=by_account(order(1))).drain()
    driver.send(order(2), key=b"stray").send(order(1)).question()
    assert driver.say("key").drain().outcome_counts == (3, 2, 0, 1)


def test_no_repeat_passes_whatever_the_keys_partitions_batches_and_lag(tmp_path):
    driver = InferringDriver(tmp_path)
    kinds = [lambda one: None, KEYS["primary key"], by_account, KEYS["Avro long"], lambda one: b"stray"]
    send = st.tuples(st.integers(0, 3), st.sampled_from([0, 0, 1, 2, 2, 2, 3, 4]), st.integers(0, 5))

    @settings(max_examples=25, derandomize=True, deadline=None, database=None)
    @given(st.lists(send, min_size=1, max_size=10), st.randoms(use_true_random=False))
    def check(sends, chance):
        driver.clear()
        for number, kind, partition in sends:
            driver.send(order(number), key=kinds[kind](order(number)), partition=partition)
        workers = [HomeInference(driver.gate.stream, driver.catalog) for _ in range(2)]
        while driver.waiting:
            driver.gate = replace(driver.gate, inference=chance.choice(workers))
            try:
                driver.step([chance.choice(driver.waiting)], most=chance.choice([1, 3, 100]))
            except Blocked:
                workers = [driver.say("primaryKey").gate.inference]
        ids = {f"e{number}" for number, _, _ in sends}
        assert Counter(one["id"] for one in driver.accepted) == Counter(ids)
        assert driver.outcome_counts == (len(sends), len(ids), 0, len(sends) - len(ids))

    check()


def test_a_key_field_may_be_null_in_the_first_records(tmp_path):
    driver = InferringDriver(tmp_path).send(order(1, account=None)).drain()
    driver.send(order(2), key=by_account(order(2))).drain().send(order(1, account=None), order(2)).drain()
    assert driver.outcome_counts == (4, 2, 0, 2)


def test_a_field_that_equals_the_first_key_by_chance_is_not_taken_for_its_source(tmp_path):
    driver = InferringDriver(tmp_path)
    for record in event(1, 1, account="1"), event(2, 1, account="2"), event(3, 3, account="2"):
        driver.send(record, key=by_account(record)).drain()
    assert driver.send(event(3, 3, account="2")).drain().outcome_counts == (4, 3, 0, 1)


def test_the_key_s_field_may_be_renamed(tmp_path):
    driver = InferringDriver(tmp_path).send(order(1), key=by_account(order(1))).drain()
    for file in tmp_path.glob("*/events.*"):
        text = file.read_text().replace('"account"', '"customer", "aliases": ["account"]')
        file.write_text(text.replace("name: account", "name: customer"))
    stream = Workspace(tmp_path).stream("events")
    driver.gate = replace(driver.gate, stream=stream, decoders=[stream.decoder(2, driver.schemas.get)])
    driver.restart().send(order(2), key=by_account(order(2))).drain()
    assert driver.send(order(2)).drain().outcome_counts == (3, 2, 0, 1)


def test_a_key_from_an_ignored_field_is_not_from_the_record(tmp_path):
    driver = InferringDriver(tmp_path, "dedupe: {ignore: [note]}").send(
        order(1, note="send-a"), key=b"send-a"
    )
    assert "`home: primaryKey`" in driver.question()


def test_a_repeat_is_caught_though_it_differs_in_a_partitioned_field_that_is_ignored(tmp_path):
    driver = InferringDriver(tmp_path, "dedupe: {ignore: [note]}", note="partitioned: true")
    assert driver.send(order(1, note="host-a"), order(1, note="host-b")).drain().outcome_counts == (
        2,
        1,
        0,
        1,
    )


def test_the_gate_asks_once_the_key_s_field_comes_to_be_ignored(tmp_path):
    driver = InferringDriver(tmp_path).send(order(1, note="send-a"), key=b"send-a").drain()
    write_stream(tmp_path, pipeline="dedupe: {ignore: [note]}")
    driver.gate, driver.files = (
        replace(driver.gate, stream=Workspace(tmp_path).stream("events")),
        ("dedupe: {ignore: [note]}", {}),
    )
    for note in "send-b", "send-c":
        driver.send(order(2, note=note), key=note.encode())
    assert "note, which is in dedupe.ignore" in driver.restart().question()
    assert driver.say("primaryKey").drain().outcome_counts == (3, 2, 0, 1)


@pytest.mark.parametrize("answer", ["key", "primaryKey"])
def test_a_producer_may_serialize_the_primary_key_after_a_publish(tmp_path, answer):
    driver = InferringDriver(tmp_path).send(order(0), key=b"e0", headers=FROM_PUBLISH).drain()
    key = KEYS["Avro text"]
    for number in range(4):
        driver.send(order(number), key=key(order(number))).drain()
    assert driver.outcome_counts == (5, 4, 0, 1)
    driver.send(order(4), key=b"stray").question()
    driver.say(answer)
    for number in range(4):
        driver.send(order(number), key=key(order(number)))
    assert driver.drain().outcome_counts == (10, 5, 0, 5)


def test_a_key_may_have_any_number_of_schema_ids_or_its_id_in_a_header(tmp_path):
    driver, bare = InferringDriver(tmp_path), framed("string", order(0)["account"])[5:]
    for number in range(20):
        driver.send(order(3 * number), key=b"\0\0\0\1%c" % (100 + number) + bare).drain()
    driver.send(order(0), order(60), key=bare).drain().say("key")
    driver.send(order(3), key=b"\0\0\0\2\2" + bare).drain()
    assert (driver.outcome_counts, len({one.partition for one in driver.validated})) == ((23, 21, 0, 2), 1)


@pytest.mark.parametrize(
    "key",
    [
        lambda one: json.dumps({"account": one["account"]}).encode(),
        lambda one: json.dumps({"account": one["account"]}, ensure_ascii=False).encode(),
        lambda one: b"\0\0\0\0\7\0" + (b"\x08%c" % one["amount"] if one["amount"] else b""),
        lambda one: b"\0\0\0\0%c" % (100 + one["revision"]) + framed("string", one["account"])[5:],
    ],
    ids=["ASCII JSON", "JSON", "Protobuf leaves out a zero", "a new key schema"],
)
def test_keys_that_write_one_field_in_several_forms_keep_their_order_and_their_repeats(tmp_path, key):
    driver, names = InferringDriver(tmp_path), ["Ann", "José", 'The "Bar"']
    records = [event(f"e{n}", n % 3, account=names[n % 3], revision=1 + n // 6) for n in range(9)]
    for most in 1, 100:
        driver.clear()
        for record in records:
            driver.send(record, key=key(record))
        assert driver.drain(most=most).restart().send(*records).drain().outcome_counts == (18, 9, 0, 9)
        homes = {
            (one["account"], sent.partition)
            for one, sent in zip(driver.accepted, driver.validated, strict=True)
        }
        assert len(homes) == 3


def test_under_tombstones_a_key_in_a_second_form_is_asked_about(tmp_path):
    driver = InferringDriver(tmp_path, "tombstones: pass").send(order(1), key=b"e1").drain()
    assert "`home: key`" in driver.send(order(1), key=KEYS["Avro text"](order(1))).question()


@pytest.mark.parametrize("most", [1, 100])
def test_under_tombstones_a_key_may_have_any_schema_id(tmp_path, most):
    driver = InferringDriver(tmp_path, "tombstones: pass")
    for number in range(4):
        for schema_id, record in (7, order(number)), (8, None), (9, order(number)), (7, order(number)):
            driver.send(record, key=b"\0\0\0\0%c\x04e%d" % (schema_id, number)).drain(most=most)
    assert driver.outcome_counts == (16, 12, 0, 4)
    assert len({(one.key[5:], one.partition) for one in driver.validated}) == 4


def test_the_key_that_our_clients_fill_in_counts_as_none(tmp_path):
    driver = InferringDriver(tmp_path).send(order(1), key=by_account(order(1))).drain()
    assert driver.send(order(1), key=b"e1", headers=FROM_PUBLISH).drain().outcome_counts == (2, 1, 0, 1)


def test_an_invalid_record_stops_nothing_and_its_repair_goes_by_its_values(tmp_path):
    driver = InferringDriver(tmp_path).send(order(1), key=by_account(order(1)))
    driver.send(order(1, amount=-1), key=b"stray").drain()
    assert driver.command(driver.quarantine[0], value=order(1)).drain().outcome_counts == (2, 1, 1, 1)


def test_a_stream_applied_before_homes_were_inferred_never_asks(tmp_path):
    driver = InferringDriver(tmp_path)
    keys = msgspec.json.decode(
        b'{"partitioned": [], "primary": ["id"], "keeps_state": true}', type=StreamKeys
    )
    assert keys.updated(driver.gate.stream) == keys
    driver.gate = replace(driver.gate, manifest=msgspec.structs.replace(driver.gate.manifest, keys=keys))
    assert driver.send(order(1), key=b"x").send(order(1), key=b"y").drain().outcome_counts == (2, 2, 0, 0)


def test_an_inferred_home_with_state_changes_only_in_answer_to_the_question(tmp_path):
    driver = InferringDriver(tmp_path).send(order(1), key=by_account(order(1))).drain()
    with pytest.raises(ConfigError, match="fixed the home as the Kafka key, and the files now say id"):
        driver.say("primaryKey")
    assert driver.say("account").send(order(1), key=b"stray").drain().outcome_counts == (2, 1, 0, 1)


def test_transitions_are_offered_only_the_home_that_keeps_their_state(tmp_path):
    driver = InferringDriver(tmp_path, "dedupe: {updates: accept}", more=LIFE)
    driver.send(order(1, note="NEW"), key=by_account(order(1))).drain()
    assert "primaryKey" not in driver.send(order(2, note="NEW"), key=b"stray").question()
    with pytest.raises(ConfigError, match="set `home: key`"):
        driver.say("primaryKey")
    assert driver.say("key").drain().outcome_counts == (2, 2, 0, 0)


@pytest.mark.parametrize(
    ("home", "expected"),
    [("key", b"k"), ("primaryKey", b"1"), ("note", b"n"), ("[note, amount]", b"n|1"), ("lat", b"1")],
)
def test_home_wins_over_partitioned_and_a_null_field_leaves_it_to_the_primary_key(tmp_path, home, expected):
    driver = InferringDriver(tmp_path, f"home: {home}", account="partitioned: true")
    gate = driver.gate
    driver.gate = replace(gate, manifest=msgspec.structs.replace(gate.manifest, partitions=997))
    driver.state = {slot: {} for slot in range(997)}
    seen = driver.send(event(1, account="a", note="n"), key=b"k").drain().validated
    assert [(one.key, one.partition) for one in seen] == [(b"k", murmur2(expected, 997))]


def test_transitions_go_by_a_home_field_under_any_key(tmp_path):
    driver = InferringDriver(tmp_path, "home: account", more=LIFE)
    for id, account, state in (1, "a", "NEW"), (2, "a", "PAID"), (3, "a", "NEW"), (4, None, "NEW"):
        driver.send(event(id, account=account, note=state), key=b"k%d" % (id * 11)).drain()
    assert [rules_of(one.headers) for one in driver.quarantine] == [
        [("life", "note")],
        [("home_key", "account")],
    ]
