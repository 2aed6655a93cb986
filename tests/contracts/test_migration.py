import json

import pytest

from headrace.contracts.migration import Migration
from headrace.contracts.workspace import Workspace
from headrace.core.errors import ConfigError
from headrace.schemas.model.columns import build, to_frame, values_of, visible
from tests.migrating import NEW, OLD, PREVIOUS, SOURCES, write_orders

UP, DOWN = 'net_amount: "ROUND(total_amount / 1.19)"', 'total_amount: "ROUND(net_amount * 1.19)"'
SAME_NAME = {"schema": OLD, "edits": [("net_amount", "total_amount")]}


def load(root, *changes, **files):
    previous = PREVIOUS
    for before, after in changes:
        previous = previous.replace(before, after)
    write_orders(root, SOURCES[2] + previous, **files)
    return Workspace(root).stream("orders")


@pytest.mark.parametrize(
    ("changes", "files", "complaint"),
    [
        ([(UP, "")], {}, "7: net_amount of schemas/order-v2.avsc has no source"),
        ([("(total_amount", "(totl_amount")], {}, "7: up.net_amount cannot .* did you mean total_amount"),
        ([("{net_amount", "{nett_amount")], {}, "7: up.nett_amount cannot .* did you mean net_amount"),
        ([(DOWN, "total_amount: currency")], {}, "8: .*it gives text, and total_amount is long"),
        ([(DOWN, "total_amount: 1.5")], {}, "8: .*does not fit long"),
        ([(DOWN, "total_amount: null")], {}, "8: .*it gives null"),
        ([(UP, f"{UP}, customer_id: LOWER(customer_email)")], {}, "7: .*would flow into customer_id"),
        ([], {"edits": [("tags: [pii]", "tags: []")]}, "7: .*would flow into customer_email"),
        ([(UP, f"{UP}, order_id: UPPER(order_id)")], {}, "3: order_id identifies or places a record"),
        ([], {"edits": [("partitioned: true", "partitioned: false")]}, "4: the partitioned field changes"),
        ([(UP, f"{UP}, status: LOWER(status)")], {}, "7: the transitions of status would lose"),
        ([], {"edits": [("version: 2.0.0", "version: 1.1.0")]}, "4: .*earlier major version"),
        ([("2099-06-30", "30.06.2099")], {}, "6: .*not a date such as"),
        ([("order.avsc", "ordr.avsc")], {}, "5: there is no file"),
        ([(UP, ""), (DOWN, "")], SAME_NAME, "7: total_amount would be copied .* tax is included"),
        ([("net_amount", "total_amount")], SAME_NAME, "5: the two schemas are alike"),
    ],
)
def test_a_fault_in_a_migration_is_reported_by_file_and_line(tmp_path, changes, files, complaint):
    with pytest.raises(ConfigError, match=f"pipelines/orders.yaml:{complaint}"):
        load(tmp_path, *changes, **files)


def test_fields_are_copied_moved_computed_and_defaulted_at_any_depth(tmp_path):
    def record(name, *fields):
        return {"type": "record", "name": name, "fields": [{"name": n, "type": t} for n, t in fields]}

    tags = {"type": "array", "items": "string"}
    price = {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}
    before = record("A", ("tags", tags), ("item", ["null", record("I", ("sku", "string"), ("cents", "int"))]))
    after = record(
        "B", ("labels", tags), ("item", ["null", record("J", ("sku", "string"), ("price", price))])
    )
    after["fields"].append({"name": "channel", "type": "string", "default": "web"})
    previous = PREVIOUS.replace(UP, "labels: tags, item.price: item.cents / 100")
    write_orders(tmp_path, SOURCES[2] + previous.replace(DOWN, "tags: labels, item.cents: item.price * 100"))
    for suffix, major, schema in ("", 1, before), ("-v2", 2, after):
        (tmp_path / f"schemas/order{suffix}.avsc").write_text(json.dumps(schema))
        (tmp_path / f"contracts/orders{suffix}.odcs.yaml").write_text(
            f"{{apiVersion: v3.2.0, kind: DataContract, id: o, version: {major}.0.0, status: active, "
            "schema: [{name: O}]}"
        )
    stream = Workspace(tmp_path).stream("orders")
    root = stream.previous.schema.root
    records = [{"tags": ["a"], "item": {"sku": "s", "cents": 1999}}, {"tags": [], "item": None}]
    column = build(root, records)
    converted, errors = Migration(stream).up.convert(column, to_frame(visible(root, root, column)))
    assert not errors
    assert values_of(stream.schema.root, converted) == [
        {"labels": ["a"], "item": {"sku": "s", "price": 1999}, "channel": "web"},
        {"labels": [], "item": None, "channel": "web"},
    ]


def test_a_sound_migration_loads_with_both_versions(tmp_path):
    stream = load(tmp_path, schema=NEW)
    assert [one.contract.label for one in stream.versions] == ["orders@2.0.0", "orders@1.0.0"]
    with pytest.raises(ConfigError, match="no major version 3, only 2 and 1"):
        stream.at(3)
