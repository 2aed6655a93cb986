"""What the records show about each field, and the choices that follow. Keeps no value."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import polars as pl

from headrace.client.homes import key_of
from headrace.client.key_formats import fields_of, formats_of, render
from headrace.documents import suggestion
from headrace.errors import ConfigError
from headrace.ops.draft.names import is_identifier, words
from headrace.ops.draft.origin import Origin
from headrace.ops.draft.personal import holds_personal_values, is_personal_name
from headrace.schemas.canonical import field as column_at
from headrace.schemas.decoder import Decoded
from headrace.schemas.types import Type
from headrace.schemas.violation import Violation

#: Ids of these name one record, and so keep nothing in order.
_OWN_IDS = ("event", "message", "record", "request", "row", "trace", "uuid", "guid")


@dataclass
class Evidence:
    records: int = 0
    #: Records that do not fit, by the reason.
    misfits: Counter[str] = field(default_factory=Counter)
    personal: set[str] = field(default_factory=set)
    nulls: Counter[str] = field(default_factory=Counter)
    #: In the first batch.
    distinct: dict[str, int] = field(default_factory=dict)
    unique: set[str] = field(default_factory=set)
    #: The fields that the Kafka key is made from.
    keys: set[str] = field(default_factory=set)


def gather(origin: Origin) -> Evidence:
    root = origin.schema.root
    named = (one.type.path for node in root.walk() for one in node.fields)
    evidence = Evidence(personal=set(filter(is_personal_name, named)))
    for decoded in origin.batches:
        evidence.misfits.update(_reason(found[0]) for found in decoded.violations.values())
        evidence.personal.update(path for column in decoded.frame for path in _personal(column, column.name))
        if origin.keys and not evidence.records:
            evidence.keys = _key_fields(origin, decoded)
        for node, _ in _scalars(root):
            _see(evidence, decoded, node.path)
        evidence.records += len({*decoded.rows.tolist(), *decoded.violations})
    return evidence


def home_field(origin: Origin, evidence: Evidence, wanted: str | None) -> str:
    """It becomes required, so first of all it should never be null. Raises ConfigError."""
    scalars = {node.path: (node, optional) for node, optional in _scalars(origin.schema.root)}
    if wanted is not None and wanted not in scalars:
        raise ConfigError(f"there is no single-valued field {wanted}{suggestion(wanted, scalars)}")
    if not scalars:
        raise ConfigError("the records have no single value to be partitioned by; add a field for that")

    def rank(path: str) -> tuple[int, ...]:
        (node, optional), distinct = scalars[path], evidence.distinct.get(path, 0)
        return (
            evidence.nulls[path] if evidence.records else optional,
            path not in evidence.keys,
            path in evidence.personal,
            distinct < min(8, (evidence.records - evidence.misfits.total()) // 4),
            not is_identifier(path),
            node.kind not in ("string", "int", "long") or node.logical not in ("", "uuid"),
            words(path)[:1] in ([word] for word in _OWN_IDS),
            0 if is_identifier(path) else -distinct,
        )

    return wanted or min(scalars, key=rank)


def key_candidate(origin: Origin, evidence: Evidence) -> str | None:
    """An id that is never null and was not seen twice. With no records, one named like event_id."""
    ids = [
        node.path
        for node, optional in _scalars(origin.schema.root)
        if is_identifier(node.path) and not (evidence.nulls[node.path] if evidence.records else optional)
    ]
    own = [path for path in ids if words(path)[0] in (*_OWN_IDS, "id")]
    unique = (path for path in (*own, *ids) if path in evidence.unique)
    return next(unique if evidence.records else iter(own), None)


def _reason(violation: Violation) -> str:
    """Only a message about the whole record is sure to quote no value."""
    return f"{violation.rule} in {violation.field}" if violation.field else violation.message


def _see(evidence: Evidence, decoded: Decoded, path: str) -> None:
    texts = key_of(decoded.frame, [path]) if not evidence.records else None
    evidence.nulls[path] += decoded.frame.select(column_at(path)).to_series().null_count()
    if texts is not None:
        evidence.distinct[path] = texts.n_unique()
        if evidence.distinct[path] == len(texts):
            evidence.unique.add(path)


def _key_fields(origin: Origin, decoded: Decoded) -> set[str]:
    keys = [origin.keys[at] for at in decoded.rows.tolist()]
    formats = formats_of(keys[0], decoded.frame[0]) if keys and keys[0] else []
    fitting = (one for one in formats if render(one, decoded.frame).to_list() == keys)
    return {path for one in fitting for path in fields_of(one)}


def _scalars(node: Type, optional: bool = False) -> Iterator[tuple[Type, bool]]:
    """Those outside any array, map or union, each with whether it may be null."""
    if node.kind == "optional":
        yield from _scalars(node.inner, True)
    elif node.kind not in ("record", "array", "map", "union", "recursion", "null"):
        yield node, optional
    for one in node.fields:
        yield from _scalars(one.type, optional)


def _personal(column: pl.Series, path: str) -> Iterator[str]:
    if column.dtype == pl.Struct:
        for inner in column.struct.unnest():
            yield from _personal(inner, f"{path}.{inner.name}")
    elif column.dtype == pl.List:
        yield from _personal(column.explode(empty_as_null=False, keep_nulls=False), f"{path}[]")
    elif holds_personal_values(column):
        yield path
