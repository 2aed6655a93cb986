"""One spelling of a path, in the schema, the frame, violations and digests."""

from datetime import UTC, datetime

import pytest

from headrace.schemas.model.keys import column_at
from tests.schemas.wire import DATE, MILLIS, broken, from_avro, from_json, parse, record

WHO = record(who=["null", record("shop.Person", born=DATE, sent="int"), record("Firm", vat="string"), "long"])


def test_a_branch_is_a_step_of_the_path_and_each_path_reads_its_column():
    schema = parse(WHO)
    branches = {"who.Person", "who.Firm", "who.long"}
    assert schema.paths == {"who", *branches, "who.Person.born", "who.Person.sent", "who.Firm.vat"}
    assert [schema.empty_frame.select(column_at(path)).width for path in schema.paths] == [1] * 7


def test_branches_of_one_name_are_distinguished_by_their_namespaces():
    schema = parse(record(who=[record("shop.Person", a="int"), record("crm.Person", a="int")]))
    assert {"who.shop_Person.a", "who.crm_Person.a"} <= schema.paths


def test_violations_and_unknown_keys_name_their_branch():
    decoded = from_json(WHO, [{"who": {"born": "x", "sent": 1, "pet": 1}}, {"who": "x"}])
    assert broken(decoded) == {0: [("type", "who.Person.born")], 1: [("type", "who")]}
    assert decoded.unknown == {0: ("who.Person.pet",)}


@pytest.mark.parametrize("path", ["who.Person.sent", "who.Person", "who"])
def test_a_digest_ignores_a_path_through_a_branch(path):
    decoded = from_avro(WHO, [{"who": {"born": 1, "sent": sent}} for sent in (1, 2)])
    assert (len(set(decoded.fingerprints())), len(set(decoded.fingerprints([path])))) == (2, 1)


def test_a_time_zone_holds_in_a_branch_and_at_any_depth():
    schema = record(u=[record("P", at=MILLIS, up=["null", "P"]), "long"])
    document = {"u": {"at": "1970-01-01T00:00:00", "up": {"at": "1970-01-01T00:00:00"}}}
    found = from_json(schema, [document], timezones={"u.P.at": "America/New_York"}).frame.item()["P"]
    assert found == {"at": datetime(1970, 1, 1, 5, tzinfo=UTC), "up": '{"at":18000000,"up":null}'}
