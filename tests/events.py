"""A small stream of events, as the files that a user would write."""

import io
import json

import fastavro

SCHEMA = {
    "type": "record",
    "name": "Event",
    "namespace": "test",
    "fields": [
        {"name": "id", "type": "string"},
        {"name": "account", "type": ["null", "string"], "default": None},
        {"name": "amount", "type": "long"},
        {"name": "revision", "type": "int", "default": 0},
        {"name": "note", "type": ["null", "string"], "default": None},
        {"name": "lat", "type": ["null", "double"], "default": None},
        {"name": "lon", "type": ["null", "double"], "default": None},
    ],
}

CONTRACT = """\
apiVersion: v3.2.0
kind: DataContract
id: events
version: 1.0.0
status: active
team: {{name: testers, members: [{{username: owner@example.com, role: owner}}]}}
schema:
  - name: Event
    properties:
      - {{name: id, logicalType: string, required: true, {id}}}
      - {{name: account, logicalType: string, {account}}}
      - {{name: amount, logicalType: integer, logicalTypeOptions: {{minimum: 0}}}}
      - {{name: revision, logicalType: integer}}
      - {{name: note, logicalType: string, {note}}}
      - {{name: lat, logicalType: number}}
      - {{name: lon, logicalType: number}}
    quality:
      - id: modest
        type: custom
        engine: headrace
        severity: warning
        implementation: {{check: amount < 1000000}}
{more}
"""


def write_stream(
    root, name="events", pipeline="", *, id="primaryKey: true", account="", note="", more="", schema=SCHEMA
):
    """`pipeline` and `more` are further lines of YAML; the rest are further keys of those fields."""
    contract = CONTRACT.format(id=id, account=account, note=note, more=more)
    sources = f"contract: contracts/{name}.odcs.yaml\nschema: schemas/{name}.avsc"
    files = {
        f"schemas/{name}.avsc": json.dumps(schema),
        f"contracts/{name}.odcs.yaml": contract,
        f"pipelines/{name}.yaml": f"{sources}\n{pipeline}\n",
    }
    for file, text in files.items():
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).write_text(text)


def event(id, amount=1, **fields):
    return {"id": str(id), "amount": amount, **fields}


def avro(record, schema_id, schema=SCHEMA):
    payload = io.BytesIO()
    fastavro.schemaless_writer(payload, schema, record)
    return b"\0" + schema_id.to_bytes(4) + payload.getvalue()


def unframed(value, schema=SCHEMA):
    return fastavro.schemaless_reader(io.BytesIO(value[5:]), schema)


def rules_of(headers):
    return [(one["rule"], one["field"]) for one in json.loads(dict(headers)["headrace.violations"])]
