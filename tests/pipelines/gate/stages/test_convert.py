import json
import random
from functools import partial
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from headrace.catalog.manifest import MajorVersionOutput, StreamKeys
from headrace.contracts.workspace import Workspace
from headrace.core.clock import parse_time
from headrace.kafka import headers as h
from headrace.pipelines.gate.canary import candidate_of
from headrace.pipelines.gate.pipeline import Gate
from tests.events import avro, rules_of, unframed
from tests.gate_driver import DriverRecord, GateDriver
from tests.migrating import NEW, OLD, PREVIOUS, SOURCES, new, old, order, write_orders
from tests.pipelines.gate.stages.test_superseded import seek_to_start
from tests.schemas.wire import parse

JSON = ("content-type", b"application/json")
MAJOR_VERSIONS = {
    1: MajorVersionOutput(0, "validated", 1, schema_ids=frozenset([1])),
    2: MajorVersionOutput(2, "v2", 2, schema_ids=frozenset([2])),
}
RETIRED = parse_time("2099-07-01T00:00:00Z")


class TwoVersionDriver(GateDriver):
    """`validated` is the old version's topic, and `v2` the new one's."""

    def __init__(self, root):
        super().__init__(root)
        self.root, self.v2 = root, []

    def run(self, pipeline=SOURCES[2] + PREVIOUS, schema=NEW, **files):
        """Takes other files and keeps its state, as a worker that is restarted does."""
        write_orders(self.root, pipeline, schema=schema, **files)
        return self.load(schema)

    def load(self, schema=NEW):
        stream = Workspace(self.root).stream("orders")
        self.schemas = {at: parse(one) for at, one in ((1, OLD), (2, schema))}
        editions = {major: one for major, one in MAJOR_VERSIONS.items() if major <= stream.major}
        manifest = replace(self.gate.manifest, editions=editions, keys=StreamKeys.of(stream)).at(stream.major)
        self.gate = Gate.create(stream, manifest, self._schema)
        return self

    def in_both(self, before, after):
        for contract in self.root.glob("contracts/orders*"):
            contract.write_text(contract.read_text().replace(before, after))
        return self.load()

    def _write(self, result):
        self.v2 += map(DriverRecord._make, result.outputs.get("v2", ()))
        result.outputs.setdefault("validated", [])
        super()._write(result)

    @property
    def amounts(self):
        return (
            [unframed(one.value, OLD)["total_amount"] for one in self.validated],
            [unframed(one.value, NEW)["net_amount"] for one in self.v2],
        )

    @property
    def rejections(self):
        return [rule for one in self.quarantine for rule in rules_of(one.headers)]

    def send_json(self, *headers, **amounts):
        number = self.offsets["raw", 0] + len(self.queues["raw", 0])
        return self.send(
            json.dumps(order(f"j{number}", **amounts)).encode(), headers=[JSON, *headers]
        ).drain()


@pytest.fixture
def driver(tmp_path):
    return TwoVersionDriver(tmp_path)


def marks(record):
    return {name.removeprefix("headrace."): text.decode() for name, text in record.headers}


def test_a_record_passes_as_it_came_and_is_converted_for_the_other_topic(driver):
    sent = [old("a", 103), new("a", 200, "PAID"), old("a", 119, "SHIPPED")]
    driver.run().send(*sent, key=b"k", headers=[("trace", b"t")]).drain()
    assert driver.amounts == ([103, 238, 119], [87, 200, 100])
    assert [driver.validated[0].value, driver.v2[1].value, driver.validated[2].value] == sent
    assert [one[1:4] for one in driver.validated] == [one[1:4] for one in driver.v2]
    converted = {"trace": "t", "contract": "orders@2.0.0", "converted": "orders@1.0.0"}
    assert marks(driver.v2[0]) == converted | {"lossy": "total_amount"}
    assert marks(driver.v2[2]) == converted
    assert marks(driver.validated[0]) == {"trace": "t", "contract": "orders@1.0.0"}
    assert driver.outcome_counts == (3, 3, 0, 0)


def test_unknown_keys_go_on_with_a_converted_record_and_count_in_its_fingerprint(driver):
    for amount, coupon in (
        ({"total_amount": 119}, "A"),
        ({"net_amount": 100}, "A"),
        ({"net_amount": 100}, "B"),
    ):
        driver.send(json.dumps(order("a", **amount, coupon=coupon, zone=1)).encode(), headers=[JSON])
    assert driver.run().drain().outcome_counts == (3, 1, 1, 1)
    assert marks(driver.v2[0])["unknown-fields"] == '{"coupon":"A","zone":1}'


@pytest.mark.parametrize("most", [1, 7, 1000])
def test_both_topics_hold_the_same_records_in_the_same_order_whatever_the_batches(driver, most):
    chance, states = random.Random(5), ("CREATED", "PAID", "SHIPPED")
    count = 4 if most == 1 else 50
    for state in states:
        for id in range(count):
            written = old(id, 119 * id, state), new(id, 100 * id, state)
            driver.send(*chance.choices(written, k=2), partition=id % 4)
    driver.run().drain(most=most)
    events = [
        [(one.partition, unframed(one.value, schema)["event_id"]) for one in topic]
        for topic, schema in ((driver.validated, OLD), (driver.v2, NEW))
    ]
    assert events[0] == events[1]
    assert driver.outcome_counts == (6 * count, 3 * count, 0, 3 * count)


def test_a_record_whose_conversion_fails_reaches_neither_topic_and_a_replay_reaches_both(driver):
    driver.run(edits=[("{minimum: 0}", "{minimum: 10}")]).send(old("a", 5), old("b", -1), new("c", 2**63 - 1))
    driver.drain()
    assert driver.rejections == [
        ("minimum", "net_amount"),
        ("minimum", "total_amount"),
        ("migration", "total_amount"),
    ]
    assert [marks(one)["contract"][-5:] for one in driver.quarantine] == ["1.0.0", "1.0.0", "2.0.0"]
    assert (driver.amounts, driver.outcome_counts) == (([], []), (3, 0, 3, 0))
    assert driver.run().command(driver.quarantine[0]).drain().amounts == ([5], [4])


def test_state_holds_for_a_key_while_the_pipeline_gains_a_version_and_loses_the_old(driver):
    driver.run(SOURCES[1]).send(old("a", 119), old("b", 119)).drain()
    driver.run().send(
        old("a", 119), new("a", 100), new("b", 119), new("b", 1, "SHIPPED"), new("b", 1, "PAID")
    )
    driver.drain().send(old("c", 103), new("c", 87)).drain()
    assert driver.rejections == [("id_conflict", "event_id"), ("order_life", "status")]
    driver.run(SOURCES[2]).send(new("b", 1, "PAID"), new("b", 1, "SHIPPED"), old("d")).drain()
    assert driver.rejections[2:] == [("retired_version", "")]
    assert driver.outcome_counts == (12, 5, 3, 4)


def test_a_repeat_in_the_new_version_is_still_a_duplicate_once_the_old_is_removed(driver):
    driver.run().send(old("a", 103), old("a", 104), old("b", 119)).drain()
    assert driver.outcome_counts == (3, 2, 1, 0)
    driver.run(SOURCES[2]).send(new("a", 87), new("b", 100), new("b", 101)).drain()
    assert (driver.outcome_counts, driver.rejections) == ((6, 2, 2, 2), [("id_conflict", "event_id")] * 2)


def test_a_record_is_counted_and_closed_under_the_contract_that_it_was_written_for(driver):
    driver.run().send(old("a", -1), old("b"), new("c")).drain().command(
        driver.quarantine[0], "discard"
    ).drain()
    counts = {
        label: {k: n for k, n in one.items() if n} for label, one in driver.totals.by["contract"].items()
    }
    assert counts == {
        "orders@1.0.0": {"accepted": 1, "quarantined": 1, "discarded": 1},
        "orders@2.0.0": {"accepted": 1},
    }


def test_a_replay_keeps_the_version_that_only_its_header_named(driver):
    driver.run(edits=[("{minimum: 0}", "{minimum: 200}")])
    driver.send_json(("headrace.version", b"1"), total_amount=119, net_amount=1)
    assert driver.run().command(driver.quarantine[0]).drain().amounts == ([119], [100])


def test_under_observation_a_broken_record_is_marked_on_both_topics(driver):
    driver.run(SOURCES[2] + PREVIOUS + "mode: observe").send(old("a", -119), new("b", -200)).drain()
    assert [sorted(amounts) for amounts in driver.amounts] == [[-238, -119], [-200, -100]]
    assert [marks(one)["observed"] for one in driver.validated + driver.v2] == ["minimum"] * 4
    assert (driver.outcome_counts, driver.totals.counts["observed"]) == ((2, 2, 0, 0), 2)


def test_a_lossy_conversion_does_not_make_an_update_look_like_a_repeat(driver):
    driver.run(SOURCES[2] + PREVIOUS + "dedupe: {updates: accept}").in_both("D: [PAID", "D: [CREATED, PAID")
    driver.send(old("a", 103), old("a", 104)).drain()
    assert driver.amounts == ([103, 104], [87, 87])


def test_retirement_goes_by_arrival_and_a_later_date_recovers_what_it_rejected(driver):
    driver.now = RETIRED + 10**6
    driver.run().send(old("a"), new("a", 1, "PAID"), at=RETIRED - 1)
    driver.send(old("b", 238), new("a", 2, "SHIPPED"), at=RETIRED).drain()
    assert (driver.amounts, driver.rejections) == (([119, 1], [100, 1, 2]), [("retired_version", "")])
    driver.run(SOURCES[2] + PREVIOUS.replace("06-30", "07-01")).command(driver.quarantine[0]).drain()
    assert driver.amounts == ([119, 1, 238], [100, 1, 2, 200])


def test_json_and_unapplied_schemas_are_detected_by_their_fields_and_never_guessed(driver):
    driver.run().send_json(total_amount=119).send_json(net_amount=200).send_json(total_amount=1, net_amount=1)
    driver.send_json(("headrace.version", b"1"), total_amount=357, net_amount=1)
    driver.send_json(("headrace.version", b"7"), total_amount=1)
    wider = OLD | {"fields": [*OLD["fields"], {"name": "gift", "type": "boolean"}]}
    driver.send(avro(order("w", total_amount=476, gift=True), driver.register(wider), wider), b"junk").drain()
    assert driver.amounts == ([119, 238, 357, 476], [100, 200, 300, 400])
    assert marks(driver.v2[-1])["lossy"] == "*"
    assert driver.rejections == [("version", ""), ("version", ""), ("framing", "")]


def test_the_same_number_under_the_same_name_is_another_record_in_another_version(driver):
    previous = PREVIOUS.replace("net_amount", "total_amount") + "  unmarked: previous\n"
    driver.run(SOURCES[2] + previous, OLD, edits=[("net_amount", "total_amount")]).send(old("a", 119))
    driver.send(old("a", 119), old("a", 100), old("b", 200), headers=[("headrace.version", b"2")]).drain()
    assert (sorted(driver.amounts[0]), sorted(driver.amounts[1])) == ([119, 238], [100, 200])
    assert (driver.rejections, driver.outcome_counts) == ([("id_conflict", "event_id")], (4, 2, 1, 1))


def test_a_tombstone_reaches_both_topics(driver, tmp_path):
    pipeline = SOURCES[2] + PREVIOUS + "tombstones: pass\ndedupe: {updates: accept}"
    write_orders(tmp_path, pipeline)
    driver.in_both("partitioned: true", "partitioned: false")
    driver.send(old("a"), None, new("a"), key=b"a-CREATED").drain()
    assert [[one.value is None for one in topic] for topic in (driver.validated, driver.v2)] == [
        [0, 1, 0]
    ] * 2


@pytest.mark.parametrize("unmarked", ["previous", "current"])
def test_in_a_canary_a_new_versions_record_is_quarantined_though_it_fits_the_old_schema(tmp_path, unmarked):
    driver = TwoVersionDriver(tmp_path)
    pipeline = SOURCES[2] + PREVIOUS.replace("net_amount", "total_amount") + f"  unmarked: {unmarked}\n"
    running = driver.run(SOURCES[1]).gate
    coming = driver.run(pipeline, OLD, edits=[("net_amount", "total_amount")]).gate
    candidate = candidate_of(running.stream, coming.stream, "p", "all", lambda _: coming)
    driver.gate = SimpleNamespace(
        manifest=running.manifest, process=partial(running.process, canary=candidate.run_stages)
    )
    driver.send_json(total_amount=119).send_json((h.VERSION, b"1"), total_amount=238)
    driver.send_json((h.VERSION, b"2"), total_amount=100)
    assert (driver.amounts[0], driver.rejections) == ([119, 238], [("version", "")])
    assert h.text_of(driver.quarantine[0].headers, h.REFUSED_BY) == "running:p"


def test_a_running_gate_with_two_versions_keeps_rows_in_order_after_a_seek(driver):
    """The second reading has 238 for -238, as if the contract had been loosened."""
    driver.run(SOURCES[2] + PREVIOUS + "dedupe: {updates: accept}\n")
    driver.in_both("CREATED: [", "CREATED: [CREATED, ")
    driver.send(old("a", 119), old("a", -238), old("a", 357)).drain()
    seek_to_start(driver).send(old("a", 119), old("a", 238), old("a", 357)).drain()
    assert driver.amounts == ([119, 357], [100, 300])
