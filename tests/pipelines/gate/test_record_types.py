"""What the stages do with several record types, whatever their format."""

from dataclasses import replace
from types import SimpleNamespace

import msgspec
import pytest

from headrace.core.errors import Blocked
from headrace.kafka import headers as h
from headrace.pipelines.gate.canary import candidate_of
from headrace.pipelines.gate.stages.route import HomeInference
from headrace.pipelines.limits.claims import ChargeOutcome
from tests.pipelines.gate.stages.test_route import Records
from tests.typed_streams import (
    AVRO,
    LISTED,
    TypedGateDriver,
    audited,
    noted,
    paid,
    placed,
    rule,
    shipped,
    write_version,
)

pytestmark = pytest.mark.slow

HOME = {"home": "order_id"}


@pytest.mark.parametrize("at_first", [LISTED, ["Placed"]], ids=["several", "one"])
def test_the_home_is_inferred_across_types_with_different_primary_keys(tmp_path, at_first):
    catalog = Records(driver := TypedGateDriver(tmp_path, AVRO, at_first))
    for types, records in (at_first, [placed(7)]), (LISTED, [paid(7, "p"), noted(7)]):
        driver.apply(types)
        driver.gate = replace(driver.gate, inference=HomeInference(driver.gate.stream, catalog))
        driver.produce(*records, key=b"7").drain()
    driver.produce(paid(7, "p"), shipped(7), noted(7), partition=2).drain()
    assert (driver.outcome_counts, {one.partition for one in driver.validated}) == ((6, 5, 0, 1), {3})
    with pytest.raises(Blocked, match="a field that all types have"):
        driver.produce(paid(7, "q"), key=b"q").drain()


def test_a_record_with_no_key_has_the_primary_key_of_its_own_type_as_its_home(tmp_path):
    driver = TypedGateDriver(tmp_path, AVRO, LISTED, {"home": "key"})
    for partition in range(2):
        driver.produce(placed(7), paid(1, 7), noted(1), partition=partition)
    assert driver.drain().outcome_counts == (6, 4, 0, 2)
    assert sorted(one.partition for one in driver.validated) == [0, 1, 3, 3]


def test_a_limit_on_a_field_counts_only_the_types_that_have_it(tmp_path):
    limits = [{"per": per, "limit": 1, "window": "1m"} for per in ("status", "stream")]
    driver, claims = TypedGateDriver(tmp_path, AVRO, LISTED, {"rateLimits": limits, "otherTypes": "pass"}), []
    driver.gate = replace(driver.gate, charge=lambda own, _: claims.append(own) or ChargeOutcome.CHARGED)
    driver.produce(placed(7), shipped(7), audited(7), key=b"7", partition=3).drain()
    assert [one.to_list() for one in claims[0].buckets] == [[None, b"sent", None], [b""] * 3]


def test_the_ledger_and_the_marks_tell_the_types_apart(tmp_path):
    driver = TypedGateDriver(tmp_path, AVRO, LISTED, HOME | {"mode": "observe", "input": "json"})
    driver.send_json(("paid", {"order_id": "1", "amount": 1}), ("placed", placed(None)[1]), named=True)
    driver.send_json(paid(1, amount=-1), noted(1), paid(1, amount=2)).drain()
    assert driver.totals.by["missing"] == {"paid/payment_id": {"quarantined": 1}}
    assert sorted(filter(None, driver.headers(h.OBSERVED))) == ["paid/id_conflict", "paid/minimum"]
    assert (driver.outcome_counts, driver.totals.counts["incomplete"]) == ((5, 4, 1, 0), 1)


def test_a_replay_keeps_its_type_and_is_superseded_only_by_a_row_of_that_type(tmp_path):
    pipeline, strict = HOME | {"dedupe": {"updates": "accept"}}, [rule("known", check="order_id = ''")]
    objects = {name: {"quality": strict} for name in ("Shipped", "Noted")}
    driver = TypedGateDriver(tmp_path, AVRO, LISTED, pipeline, objects=objects)
    driver.produce(shipped(7), shipped(8), noted(7), partition=1).drain().apply(LISTED, pipeline)
    driver.produce(placed(7), noted(7), shipped(8, "home"), partition=1).drain()
    for record in list(driver.quarantine):
        driver.command(record)
    assert driver.drain().rejections[3:] == [("superseded", "")]
    assert driver.read()[3:] == [shipped(7), noted(7)]


def test_in_a_compacted_topic_a_record_of_an_unlisted_type_supersedes_too(tmp_path):
    driver = TypedGateDriver(tmp_path, AVRO, LISTED, {"compacted": True, "otherTypes": "pass"})
    driver.produce(paid(7, amount=-1), audited(7), key=b"7").drain()
    driver.command(driver.quarantine[0]._replace(value=driver.framed(paid(7)))).drain()
    assert driver.rejections == [("paid/minimum", "amount"), ("superseded", "")]


@pytest.mark.parametrize("other", [shipped, noted, audited])
def test_in_a_compacted_topic_a_record_comes_back_after_one_of_another_type(tmp_path, other):
    driver = TypedGateDriver(tmp_path, AVRO, LISTED, {"compacted": True, "otherTypes": "pass"})
    driver.produce(placed(7), other(7), placed(7), placed(7), key=b"7").drain()
    assert (driver.outcome_counts, driver.validated[-1].value) == ((4, 3, 0, 1), driver.validated[0].value)


def test_a_record_that_is_too_big_is_refused_whatever_its_type(tmp_path):
    driver = TypedGateDriver(tmp_path, AVRO, LISTED, HOME | {"otherTypes": "pass"})
    limits = msgspec.structs.replace(driver.gate.manifest.limits, validated_bytes=100_000)
    driver.gate = replace(driver.gate, manifest=msgspec.structs.replace(driver.gate.manifest, limits=limits))
    driver.produce(audited("x" * 100_000), shipped(1, "x" * 100_000), noted(1)).drain()
    assert (driver.read(), driver.rejections) == ([noted(1)], [("size", "")] * 2)


def test_a_canary_tries_the_rules_of_one_type(tmp_path):
    driver, small = TypedGateDriver(tmp_path, AVRO, LISTED, HOME), [rule("small", check="amount < 9")]
    running, proposed = driver.gate, driver.apply(LISTED, HOME, objects={"Paid": {"quality": small}}).gate
    canary = candidate_of(running.stream, proposed.stream, "p", "canary", lambda _: proposed).run_stages
    driver.gate = SimpleNamespace(
        manifest=running.manifest, process=lambda *own: running.process(*own, canary)
    )
    driver.produce(placed(1), paid(1, amount=9), paid(1), paid(1, amount=6)).drain()
    assert driver.rejections == [("paid/small", ""), ("paid/id_conflict", "payment_id")]
    assert driver.headers(h.REFUSED_BY, "quarantine") == ["candidate:p", None]


def test_a_lone_type_gains_others_in_a_new_major_version(tmp_path):
    previous = write_version(tmp_path, AVRO, ["Paid"]) | {"up": {"cents": "amount * 100"}}
    previous |= {"down": {"amount": "cents / 100"}}
    driver = TypedGateDriver(tmp_path, AVRO, ["Paid", "Noted"], {"otherTypes": "pass"}, previous=previous)
    driver.produce(paid(1), noted(1), audited(1), key=b"1")
    driver.send_json(paid(1, 2), paid(1, 3, cents=100), noted(1), marked=True, key=b"1").drain()
    types = {topic: driver.headers(h.TYPE, topic) for topic in ("validated", "validated2")}
    assert types["validated"] == [None, "shop.Audited", None, None]
    assert types["validated2"] == ["paid", "noted", "shop.Audited", "paid", "paid", "noted"]


def test_a_type_that_one_version_lists_never_passes_unchecked_as_of_the_other(tmp_path):
    previous = write_version(tmp_path, AVRO, ["Placed"])
    driver = TypedGateDriver(tmp_path, AVRO, ["Placed", "Paid"], {"otherTypes": "pass"}, previous=previous)
    driver.produce(paid(1, cents=-1), paid(1, cents=1), headers=[h.version_header(1)]).drain()
    assert (driver.rejections, driver.read("validated2")) == ([("paid/minimum", "cents")], [paid(1, cents=1)])
    assert driver.validated == []
