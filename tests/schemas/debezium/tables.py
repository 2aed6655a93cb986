"""A stream of change events in any converter's format, judged with no broker."""

from typing import NamedTuple

import yaml

from headrace.contracts.validation import check_rules
from headrace.contracts.workspace import Workspace
from headrace.schemas.format import NotARecord
from headrace.schemas.model.violations import UnknownSchema
from headrace.schemas.supported import format_in_registry
from tests.change_events import ChangeTable

PROPERTIES = {
    "id": "{logicalType: integer, primaryKey: true}",
    "owner": "{logicalType: string, required: true, logicalTypeOptions: {minLength: 1}}",
    "email": "{logicalType: string, tags: [pii]}",
    "balance": "{logicalType: number, physicalType: 'numeric(12,2)', logicalTypeOptions: {minimum: -2000}}",
    "status": "{logicalType: string, required: true}",
    "opened": "{logicalType: timestamp, physicalType: timestamp(6)}",
    "notes": "{logicalType: string, logicalTypeOptions: {maxLength: 10}}",
}


class Judged(NamedTuple):
    decoded: object
    #: By position, the rule and field of each violation.
    errors: dict
    warnings: dict
    messages: str


class TableStream:
    def __init__(
        self, root, converter, table=None, properties=PROPERTIES, checks=(), cdc="debezium", schema=None
    ):
        self.converter, self.table, self.ids = converter, table or ChangeTable(), {}
        rules = [
            {"id": name, "type": "custom", "engine": "headrace", "implementation": {"check": sql}}
            for name, sql in dict(checks).items()
        ]
        listed = [{"name": name, **yaml.safe_load(text)} for name, text in properties.items()]
        contract = {
            "apiVersion": "v3.1.0",
            "kind": "DataContract",
            "id": "t",
            "version": "1.0.0",
            "status": "active",
        }
        contract["schema"] = [{"name": "t", "properties": listed, "quality": rules}]
        files = {
            "t.odcs.yaml": yaml.safe_dump(contract),
            "pipelines/t.yaml": f"contract: t.odcs.yaml\ncdc: {cdc}\n",
        }
        if converter.suffix:
            files["pipelines/t.yaml"] += f"schema: t{converter.suffix}\n"
            files[f"t{converter.suffix}"] = converter.schema(schema or self.table.value_schema)
        (root / "pipelines").mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            (root / file).write_text(text)
        self.stream = Workspace(root).stream("t")
        self.decoder = self.stream.decoder(1, self.lookup)

    def lookup(self, ref):
        if not 0 < ref <= len(self.ids):
            raise UnknownSchema(f"schema {ref} is not in the registry")
        kind, text = list(self.ids)[ref - 1]
        try:
            return format_in_registry(kind).parse(text)
        except NotARecord as error:
            raise UnknownSchema(str(error), as_key=format_in_registry(kind).parse_key(text)) from None

    def records(self, events, converter=None):
        own = converter or self.converter
        return [
            own.record(one, lambda _, text: self.ids.setdefault((own.schema_type, text), len(self.ids) + 1))
            for one in events
        ]

    def judge(self, events):
        return self.judge_records(self.records(events))

    def judge_records(self, records):
        keys, values, headers = map(list, zip(*records, strict=True))
        decoded = self.decoder.decode(values, headers, keys)
        errors, warnings = (dict(one.items()) for one in check_rules(self.stream, decoded))
        errors = {
            at: decoded.violations.get(at, []) + errors.get(at, []) for at in {*errors, *decoded.violations}
        }
        named = (
            {at: [one[:2] for one in each] for at, each in found.items()} for found in (errors, warnings)
        )
        return Judged(decoded, *named, " ".join(one.message for each in errors.values() for one in each))
