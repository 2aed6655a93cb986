"""Every target, by name."""

from fuzz import json_schema, protobuf, records, rules, stored, workspace

TARGETS = {
    "framing": records.FRAMING,
    "avro": records.AVRO,
    "json": records.JSON,
    "protobuf": protobuf.RECORDS,
    "protobuf-json": protobuf.JSON,
    "json-schema-record": json_schema.RECORD,
    "json-schema": json_schema.SCHEMA,
    "schema": records.SCHEMA,
    "cursor": stored.CURSOR,
    "contract": rules.CONTRACT,
    "sql": rules.SQL,
    "pipeline": workspace.PIPELINE,
    "connector": workspace.CONNECTOR,
    "policy": workspace.POLICY,
    "audit": stored.AUDIT,
}
