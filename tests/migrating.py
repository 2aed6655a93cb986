"""The example's orders, on their way from a total with tax to a net amount, as a user would write it."""

import json
from pathlib import Path

from tests.events import avro

EXAMPLE = Path(__file__).parents[1]
OLD = json.loads((EXAMPLE / "schemas/order.avsc").read_text())
NEW = json.loads(json.dumps(OLD).replace("total_amount", "net_amount"))
SOURCES = {
    1: "contract: contracts/orders.odcs.yaml\nschema: schemas/order.avsc\n",
    2: "contract: contracts/orders-v2.odcs.yaml\nschema: schemas/order-v2.avsc\n",
}
PREVIOUS = """\
previous:
  contract: contracts/orders.odcs.yaml
  schema: schemas/order.avsc
  retires: 2099-06-30
  up: {net_amount: "ROUND(total_amount / 1.19)"}
  down: {total_amount: "ROUND(net_amount * 1.19)"}
"""


def write_orders(root, pipeline=SOURCES[2] + PREVIOUS, *, schema=NEW, edits=()):
    """`edits` are pairs of texts to replace in the new contract."""
    old = (EXAMPLE / "contracts/orders.odcs.yaml").read_text()
    new = old
    changes = ("version: 1.0.0", "version: 2.0.0"), ("total_amount", "net_amount"), ("included", "excluded")
    for before, after in (*changes, *edits):
        assert before in new
        new = new.replace(before, after)
    files = {
        "contracts/orders.odcs.yaml": old,
        "contracts/orders-v2.odcs.yaml": new,
        "schemas/order.avsc": json.dumps(OLD),
        "schemas/order-v2.avsc": json.dumps(schema),
        "pipelines/orders.yaml": pipeline,
    }
    for file, text in files.items():
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).write_text(text)


def order(id, status="CREATED", **fields):
    """`id` is the order's; each of its states has an event of its own."""
    named = {"event_id": f"{id}-{status}", "order_id": str(id), "customer_id": "c", "status": status}
    return named | {"currency": "EUR", "event_time": 1_790_000_000_000} | fields


def old(id, total=119, status="CREATED", **fields):
    return avro(order(id, status, total_amount=total, **fields), 1, OLD)


def new(id, net=100, status="CREATED", **fields):
    return avro(order(id, status, net_amount=net, **fields), 2, NEW)
