"""From a contract's tags to what messages and `tail` show."""

import json

import pytest

from headrace.contracts.display import plain_rows
from headrace.contracts.workspace import Workspace
from headrace.schemas.model.violations import MASK
from tests.schemas.wire import DATE, JSON, array, mapping, record

EMAIL = "{name: email, tags: [pii]}"
STAFF = record("Staff", id="string", email="string", boss=["null", "Staff"], team=array("Staff"))
BOSS = {"id": "b", "email": "secret", "team": []}
ANN = {"id": "a", "email": "secret", "boss": BOSS, "team": [BOSS]}


@pytest.fixture
def read(tmp_path):
    def read(schema, properties, document, top=""):
        """The record as it is shown, its messages, and its unknown paths."""
        (tmp_path / "pipelines").mkdir()
        (tmp_path / "pipelines/s.yaml").write_text("contract: c.yaml\nschema: s.avsc\n")
        (tmp_path / "s.avsc").write_text(json.dumps(schema))
        (tmp_path / "c.yaml").write_text(
            "apiVersion: v3.2.0\nkind: DataContract\nid: c\nversion: 1.0.0\nstatus: active\n"
            f"{top}\nschema: [{{name: s, properties: [{properties}]}}]\n"
        )
        stream = Workspace(tmp_path).stream("s")
        decoded = stream.decoder(1, {}.get).decode([json.dumps(document).encode()], [JSON])
        found = [*decoded.violations.get(0, ()), *stream.rules.validate(decoded.frame).errors.get(0, ())]
        [shown] = plain_rows(decoded.frame, stream.contract.personal)
        return shown, [each.message for each in found], decoded.unknown.get(0, ())

    return read


@pytest.mark.parametrize("first", ["Person", "Firm"])
def test_a_personal_misfit_in_a_union_is_not_shown_whichever_branch_is_blamed(read, first):
    branches = sorted(["Person", "Firm"], key=first.__ne__)
    schema = record(who=[record(f"shop.{name}", born=DATE) for name in branches])
    properties = "{name: who, properties: [{name: Person, properties: [{name: born, tags: [pii]}]}]}"
    _, [message], _ = read(schema, properties, {"who": {"born": "17.03.1984"}})
    assert "1984" not in message


def test_a_recursion_is_masked_if_its_record_holds_a_personal_field(read):
    shown, _, _ = read(STAFF, EMAIL, ANN)
    assert shown == {"id": "a", "email": MASK, "boss": MASK, "team": [MASK]}


def test_a_recursion_is_shown_if_the_personal_field_is_outside_its_record(read):
    schema = record(email="string", part=record("Part", of=["null", "Part"]))
    shown, _, _ = read(schema, EMAIL, {"email": "secret", "part": {"of": {}}})
    assert shown == {"email": MASK, "part": {"of": '{"of":null}'}}


def test_a_recursion_is_masked_if_it_leads_to_a_personal_field_through_another(read):
    schema = record("Staff", email="string", desk=record("Desk", by=["null", "Staff"], next=["null", "Desk"]))
    document = {"email": "e", "desk": {"next": {"by": {"email": "secret", "desk": {}}}}}
    assert read(schema, EMAIL, document)[0]["desk"] == {"by": None, "next": MASK}


def test_a_check_that_reads_a_personal_recursion_shows_no_value(read):
    check = "{name: boss, quality: [{type: custom, engine: headrace, implementation: {check: boss is null}}]}"
    assert read(STAFF, f"{EMAIL}, {check}", ANN)[1] == ["boss is null does not hold"]


@pytest.mark.parametrize(
    "misfit", [{"boss": {**BOSS, "team": "secret"}}, {"boss": "secret"}, {"team": "secret"}]
)
def test_a_misfit_at_a_personal_recursion_is_not_shown(read, misfit):
    _, [message], _ = read(STAFF, EMAIL, ANN | misfit)
    assert "secret" not in message


def test_unknown_keys_within_a_personal_recursion_are_not_named(read):
    assert read(STAFF, EMAIL, ANN | {"pet": 1, "boss": {**BOSS, "secret": 1}})[2] == ("pet", "boss.*")


def test_unknown_keys_of_a_personal_record_are_not_named(read):
    schema, document = record(n="int", c=record("C", n="int")), {"n": 1, "c": {"n": 1, "secret": 1, "too": 2}}
    assert read(schema, "{name: c, tags: [pii]}", document)[2] == ("c.*",)


def test_a_map_with_personal_keys_is_masked(read):
    properties = "{name: m, logicalType: map, map: {key: {tags: [pii]}, value: {logicalType: integer}}}"
    assert read(record(m=mapping("int")), properties, {"m": {"secret": 1}})[0] == {"m": MASK}


def test_a_personal_map_value_is_hidden_also_when_the_map_is_described_by_its_items(read):
    properties = "{name: m, items: {properties: [{name: value, tags: [pii]}]}}"
    _, [message], _ = read(record(m=mapping("int")), properties, {"m": {"k": "secret"}})
    assert "secret" not in message


def test_a_record_with_no_fields_is_shown(read):
    assert read(record(), "", {})[0] == {}


def test_a_tag_at_the_top_of_a_contract_makes_everything_personal(read):
    document = {"a": "secret", "n": "secret", "secret": 1}
    found = read(record(a="string", n="int"), "{name: a}", document, top="tags: [pii]")
    assert found == ({"a": MASK, "n": None}, ["the value is not a number"], ("*",))
