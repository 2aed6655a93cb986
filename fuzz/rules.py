"""Targets for contracts and SQL checks. What loads must also validate records without an error."""

from functools import cache

from fuzz.examples import as_json, documents, samples, schema
from fuzz.mutations import of_json, of_sql
from fuzz.target import Target
from headrace.config.documents import Document, parse_document
from headrace.contracts.loader import load_contract
from headrace.contracts.overrides import allowances
from headrace.contracts.rules.rule import RuleSet
from headrace.schemas.decoder import Decoder

_HEAD = {"apiVersion": "v3.2.0", "kind": "DataContract", "id": "orders", "version": "1.0.0"}
_CHECKS = [
    "n + i * 2 - d / 3 >= fd % 7 AND NOT b OR f < x",
    "s LIKE 'a%' ESCAPE '!' OR s ILIKE '_b' OR regexp_matches(s, '^(?=a)[a-z]{2,3}\\d$')",
    "CASE e WHEN 'A' THEN n WHEN 'B' THEN d ELSE NULL END BETWEEN 1 AND 2.5",
    "coalesce(i, nullif(n, 0), greatest(d, 1), least(f, x)) IN (1, 2, 3e2)",
    "round(d, 1) = floor(f) + ceil(x) - abs(-n) + power(2, i) * sqrt(n)",
    "length(trim(lower(s) || upper(e))) > 0 AND substring(s, 1, 2) <> left(replace(id, '-', ''), 3)",
    "ts + INTERVAL '1 day' > TIMESTAMP '2026-01-01 00:00:00' AND day - 1 < DATE '2030-01-01'",
    "extract(hour FROM ts) < year(day) AND clock < TIME '18:00:00' AND date(local) = day",
    "CAST(s AS INTEGER) = TRY_CAST(x AS DECIMAL(9, 2)) OR CAST(n AS VARCHAR) IS NOT NULL",
    "tags[1] = 'a' AND m['k'] IS DISTINCT FROM 2 AND array_contains(tags, s) AND cardinality(lines) > 0",
    "if(isnan(f), starts_with(s, 'a'), contains(concat(s, e), 'b')) OR ts - ts < INTERVAL 2 HOUR",
]
_OPTIONS = {
    "s": ("string", {"minLength": 1, "maxLength": 9, "pattern": "^[a-z]+$", "format": "email"}),
    "n": ("integer", {"minimum": 0, "exclusiveMaximum": 100, "multipleOf": 5, "format": "i32"}),
    "d": ("number", {"maximum": 99.5, "multipleOf": 0.05}),
    "x": ("number", {"exclusiveMinimum": 0, "multipleOf": 0.5}),
    "day": ("date", {"minimum": "2020-01-01"}),
    "raw": ("string", {"maxLength": 4}),
    "e": ("date", {"format": "yyyy-MM-dd", "maximum": "2030-01-01"}),
    "ts": ("timestamp", {"maximum": "2030-01-01T00:00:00Z", "defaultTimezone": "Europe/Berlin"}),
    "tags": ("array", {"minItems": 1, "maxItems": 3, "uniqueItems": True}),
}
_METRICS = [
    {"metric": "nullValues", "mustBe": 0},
    {"metric": "missingValues", "arguments": {"missingValues": [None, ""]}, "mustBeLessThan": 5},
    {"metric": "invalidValues", "arguments": {"validValues": ["a"]}, "mustBe": 0, "unit": "percent"},
]


@cache
def _frame(index):
    """A record that fits, and one whose fields are all null."""
    values = as_json(samples()[index][1], {})
    return Decoder(schema(index), 1, schema, always_json=True).decode(values, [None, None]).frame


def _validate(document, index):
    reader = schema(index)
    contract = load_contract(document, reader.name, reader.columns, reader.recursions)
    allowances(document)
    RuleSet(contract.rules).validate(_frame(index))
    return True


def _contract(data):
    return _validate(parse_document(data, "contract.yaml"), 0 if b"event_" in data else 2)


def _with(**keys):
    return {**_HEAD, "schema": [{"name": "Order", **keys}]}


def _checking(sql):
    rule = {"id": "c", "type": "custom", "engine": "headrace", "implementation": {"check": sql}}
    return _with(quality=[rule])


def _contract_seeds():
    """Small ones, since a run takes time in proportion to the file."""
    [orders] = documents("contracts/orders.odcs.yaml")
    properties = orders["schema"][0]["properties"]
    first = {"schema": [{"name": "Order", "properties": properties[:1]}]}
    typed = [{"name": n, "logicalType": t, "logicalTypeOptions": o} for n, (t, o) in _OPTIONS.items()]
    measured = [{"name": "s", "quality": [metric]} for metric in _METRICS]
    return as_json(
        orders,
        *(_HEAD | first | {key: orders[key]} for key in ("team", "slaProperties")),
        *(_with(properties=[*properties[:2], one]) for one in properties[2:7]),
        *(_with(properties=[one]) for one in (*typed, *measured)),
        _checking(_CHECKS[0]),
    )


def _sql(data):
    return _validate(Document("contract.yaml", _checking(data.decode(errors="replace")), None), 2)


CONTRACT = Target(_contract, _contract_seeds, of_json)
SQL = Target(_sql, lambda: [check.encode() for check in _CHECKS], of_sql)
