"""Every target, by name."""

from fuzz import records, rules, stored, workspace

TARGETS = {
    "framing": records.FRAMING,
    "avro": records.AVRO,
    "json": records.JSON,
    "schema": records.SCHEMA,
    "cursor": stored.CURSOR,
    "contract": rules.CONTRACT,
    "sql": rules.SQL,
    "pipeline": workspace.PIPELINE,
    "connector": workspace.CONNECTOR,
    "policy": workspace.POLICY,
    "audit": stored.AUDIT,
}
