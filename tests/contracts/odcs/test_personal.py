import json

import pytest

from headrace.catalog.versions import personal_fields
from headrace.contracts.workspace import Workspace
from headrace.ops.check import check
from tests.edits import example
from tests.schemas.wire import array, record

SCHEMA = record(id="string", buyer=record("Buyer", name="string", town="string"), phones=array("string"))


def personal(root, properties, whole="", top="", schema=SCHEMA):
    (root / "pipelines").mkdir()
    (root / "pipelines/s.yaml").write_text("contract: c.yaml\nschema: s.avsc\n")
    (root / "s.avsc").write_text(json.dumps(schema))
    (root / "c.yaml").write_text(
        "apiVersion: v3.2.0\nkind: DataContract\nid: c\nversion: 1.0.0\nstatus: active\n"
        f"{top}\nschema: [{{name: s, properties: [{properties}], {whole}}}]\n"
    )
    return personal_fields(Workspace(root).stream("s"))


def custom(name, value):
    return f"customProperties: [{{property: {name}, value: {value}}}]"


def labels(classes, tags, properties):
    return [
        *(f"classification: '{one}'" for one in classes.split(",")),
        *(f"tags: [sales, '{one}']" for one in tags.split(",")),
        *(custom(*one.split("=")) for one in properties.split(",")),
    ]


@pytest.mark.parametrize(
    "label",
    labels(
        "sensitive,SECRET,Personal,C3,3,vertraulich,機密,internal - pii,not public,***",
        "gdpr,GDPR,pIi,pii:email,PII.Sensitive,pii_false,containsPII,personal-data,PersonalData,"
        "PCI-DSS,hipaa,pii-consent:no,"
        "Special Category,Personally Identifiable Information,classification:secret,restricted",
        "pii=true,PII='True',is_pii=yes,containsPii=1,pii=email,pii=[email],x-pii=true,gdprPersonalData=yes,"
        "gdpr={basis: consent},sensitivity=high",
    ),
)
def test_a_privacy_label_makes_a_field_personal(tmp_path, label):
    assert personal(tmp_path, f"{{name: id, {label}}}") == ["id"]


@pytest.mark.parametrize(
    "label",
    labels(
        "public,Internal,INTERNAL USE ONLY,non-sensitive,unclassified,",
        "finance,non-pii,NoPII,pii:false,pii: no,PII.None,personalization,philosophy,classification:public",
        "pii=false,pii=no,sensitivity=public,privacyPolicy=x,x-pii=false,nonPii=true",
    ),
)
def test_other_labels_do_not(tmp_path, label):
    assert personal(tmp_path, f"{{name: id, {label}}}") == []


@pytest.mark.parametrize("label", ["tags: [gdpr]", custom("pii", "true")])
@pytest.mark.parametrize(
    ("properties", "whole", "top", "fields"),
    [
        ("{name: buyer, properties: [{name: name, %s}]}", "", "", ["buyer.name"]),
        ("{name: buyer, %s, properties: [{name: town, classification: public}]}", "", "", ["buyer"]),
        ("{name: phones, items: {%s}}", "", "", ["phones[]"]),
        ("{name: id, semanticType: measure, %s}", "", "", ["id"]),
        ("{name: id}", "%s", "", ["buyer", "id", "phones"]),
        ("{name: id}", "", "%s", ["buyer", "id", "phones"]),
    ],
)
def test_a_label_counts_at_any_place_in_the_contract(tmp_path, label, properties, whole, top, fields):
    assert personal(tmp_path, *(text.replace("%s", label) for text in (properties, whole, top))) == fields


def test_another_schema_object_labels_the_nested_record_that_it_describes(tmp_path):
    buyer = "{name: Buyer, properties: [{name: name, tags: [gdpr]}, {name: town}]}"
    unrelated = "{name: Staff, tags: [pii], properties: [{name: town}, {name: salary}]"
    assert personal(tmp_path, "{name: id}", f"physicalName: {SCHEMA['name']}}}, {buyer}, {unrelated}") == [
        "buyer.name"
    ]


PII = {"confluent:tags": ["PII"]}
CARD = {"type": "record", "name": "Card", "fields": [{"name": "number", "type": "string", **PII}]}


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ({"type": ["null", "string"], **PII}, ["x"]),
        ({"type": ["null", {"type": "string", **PII}]}, ["x"]),
        ({"type": {"type": "array", "items": {"type": "string", "pii": True}}}, ["x"]),
        ({"type": ["int", "string"], "classification": "secret"}, ["x"]),
        ({"type": {"type": "enum", "name": "Faith", "symbols": ["A"], "tags": "gdpr"}}, ["x"]),
        ({"type": {"type": "map", "values": CARD}}, ["x[].value.number", "x{}.number"]),
        ({"type": ["string", {**CARD, "namespace": "bank"}]}, ["x.Card.number"]),
        ({"type": record("Both", first=CARD, second=array("Card"))}, ["x.first.number", "x.second[].number"]),
        ({"type": "string", "doc": "pii", "pii": False, "secret": None, "confluent:tags": ["sales"]}, []),
    ],
)
def test_a_label_in_the_avro_schema_counts(tmp_path, field, fields):
    schema = {**SCHEMA, "namespace": "shop", "fields": [*SCHEMA["fields"], {"name": "x", **field}]}
    assert personal(tmp_path, "{name: id}", schema=schema) == fields


def test_check_lists_the_personal_fields(tmp_path):
    assert check(Workspace(example(tmp_path))).as_json()["personal"] == {"orders": ["customer_email"]}
