"""Governed changes of streams that read more, or less, than one schema file."""

import json

from confluent_kafka.schema_registry import SchemaRegistryClient

from tests.format_streams import PROTOBUF_STREAM, order, write_files
from tests.governance.deployment import GovernedDeployment

ALONE = """\
apiVersion: v3.2.0
kind: DataContract
id: alone
version: 1.0.0
status: active
team: {name: testers}
schema:
  - name: Click
    properties:
      - {name: id, logicalType: string, primaryKey: true}
"""
CUSTOMER = "  - {name: Customer, properties: [{name: country, logicalType: string}]}\n"


def test_one_proposal_changes_an_import_adds_a_type_and_changes_a_contract_alone(deployment):
    client = SchemaRegistryClient({"url": deployment.env.registry.url})
    PROTOBUF_STREAM.write(deployment.root, "typed", "home: key")
    typed = deployment.root / "contracts/typed.odcs.yaml"
    typed.write_text(typed.read_text().replace(", primaryKey: true", ""))
    pipeline = "contract: contracts/alone.odcs.yaml\n"
    write_files(deployment.root, {"contracts/alone.odcs.yaml": ALONE, "pipelines/alone.yaml": pipeline})
    deployment.apply()
    governed, names = GovernedDeployment(deployment), ("typed", "alone")
    raw = {name: deployment.topic("raw", name) for name in names}
    orders = {name: PROTOBUF_STREAM.serializer(client, raw[name], of="Order") for name in names[:1]}

    def records_of(name):
        write = orders.get(name, lambda record: json.dumps(record).encode())
        return lambda number: [write(order(number))]

    governed.edit("email = 2;", "email = 2;\n  string city = 3;", "schemas/customer.proto")
    governed.edit(
        "schemas/order.proto", "[schemas/order.proto, schemas/customer.proto]", "pipelines/typed.yaml"
    )
    with typed.open("a") as contract:
        contract.write(CUSTOMER)
    with (deployment.root / "contracts/alone.odcs.yaml").open("a") as contract:
        contract.write("      - {name: page, logicalType: string}\n")
    for name in names:
        governed.edit("1.0.0", "1.1.0", f"contracts/{name}.odcs.yaml")
    id = governed.approved()
    with (
        deployment.running(),
        governed.traffic(records_of("typed"), "typed") as typed_sent,
        governed.traffic(records_of("alone"), "alone") as alone_sent,
    ):
        assert governed.execute(id) == "SUCCEEDED", governed.proposal(id).closing
    customer = PROTOBUF_STREAM.serializer(client, raw["typed"], of="Customer")({"country": "GB"})
    deployment.send([customer], "typed", partition=0)
    deployment.send([b'{"id": "x", "page": 1}'], "alone", partition=0)
    deployment.drain()
    counts = [deployment.outcome_counts(name)[1:] for name in names]
    assert counts == [(len(typed_sent) + 1, 0, 0), (len(alone_sent), 1, 0)]
    assert "customer.city" in deployment.workspace.stream("typed").paths
    assert not any(one.changes for one in deployment.apply().values())
