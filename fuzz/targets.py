"""Every target, by name."""

from fuzz import protobuf, records, rules, stored, workspace

TARGETS = {
    "framing": records.FRAMING,
    "avro": records.AVRO,
    "json": records.JSON,
    "protobuf": protobuf.RECORDS,
    "protobuf-json": protobuf.JSON,
    "schema": records.SCHEMA,
    "cursor": stored.CURSOR,
    "contract": rules.CONTRACT,
    "sql": rules.SQL,
    "pipeline": workspace.PIPELINE,
    "connector": workspace.CONNECTOR,
    "policy": workspace.POLICY,
    "audit": stored.AUDIT,
}
