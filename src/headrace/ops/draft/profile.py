"""Statistics of the sampled records, and the choice of home key and primary key from them. Keeps no value."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import polars as pl

from headrace.config.documents import suggestion
from headrace.contracts.home_key import key_of
from headrace.contracts.key_formats import fields_of, formats_of, render
from headrace.core.errors import ConfigError
from headrace.ops.draft.heuristics import holds_personal_values, is_identifier, is_personal_name, words
from headrace.ops.draft.sources import DraftType
from headrace.schemas.decoder import DecodedBatch
from headrace.schemas.model.keys import column_at
from headrace.schemas.model.types import Type
from headrace.schemas.model.violations import Violation

#: An id with one of these words first is unique to its record, so it is a poor home key.
_OWN_IDS = ("event", "message", "record", "request", "row", "trace", "uuid", "guid")


@dataclass
class SampleProfile:
    #: The type of the records.
    root: Type
    records: int = 0
    #: How many records cannot be decoded, by reason.
    invalid: Counter[str] = field(default_factory=Counter)
    personal: set[str] = field(default_factory=set)
    nulls: Counter[str] = field(default_factory=Counter)
    #: The number of distinct values of each field, and the fields with no repeat, in the first batch.
    distinct: dict[str, int] = field(default_factory=dict)
    unique: set[str] = field(default_factory=set)
    #: The fields that the Kafka key is made from.
    keys: set[str] = field(default_factory=set)


def profile_of(source: DraftType) -> SampleProfile:
    root = source.schema.root
    named = (one.type.path for node in root.walk() for one in node.fields)
    profile = SampleProfile(root, personal=set(filter(is_personal_name, named)))
    for decoded in source.batches:
        profile.invalid.update(_reason(found[0]) for found in decoded.violations.values())
        profile.personal.update(path for column in decoded.frame for path in _personal(column, column.name))
        if source.keys and not profile.records:
            profile.keys = _key_fields(source, decoded)
        for node, _ in _scalars(root):
            profile.nulls[node.path] += decoded.frame.select(column_at(node.path)).to_series().null_count()
            if not profile.records:
                texts = key_of(decoded.frame, [node.path])
                profile.distinct[node.path] = texts.n_unique()
                if profile.distinct[node.path] == len(texts):
                    profile.unique.add(node.path)
        profile.records += len({*decoded.rows.tolist(), *decoded.violations})
    return profile


def home_field(profiles: Sequence[SampleProfile], wanted: str | None) -> str:
    """The best field to partition by, of those that all types share. Empty if there is none.

    It becomes required, so nulls count most. Raises ConfigError.
    """
    ranks = [
        {
            node.path: (str(node), _rank(one, node, optional))
            for node, optional in _scalars(one.root)
            if len(profiles) == 1 or len(node.symbols) != 1
        }
        for one in profiles
    ]
    shared = [
        path for path in ranks[0] if all(path in own and own[path][0] == ranks[0][path][0] for own in ranks)
    ]
    if wanted is not None and wanted not in shared:
        where = " in every type" * (len(profiles) > 1)
        raise ConfigError(f"there is no single-valued field {wanted}{where}{suggestion(wanted, shared)}")
    totals = {path: [*map(sum, zip(*(own[path][1] for own in ranks), strict=True))] for path in shared}
    return wanted or min(shared, key=totals.__getitem__, default="")


def primary_key(profile: SampleProfile, key_fields: Sequence[str]) -> tuple[str, ...]:
    """Of a table: the fields of its Kafka key, or those that it is made from. Empty if the row lacks one."""
    scalars = [node.path for node, _ in _scalars(profile.root)]
    fields = key_fields or [path for path in scalars if path in profile.keys]
    return tuple(fields) if set(fields) <= set(scalars) else ()


def _rank(profile: SampleProfile, node: Type, optional: bool) -> tuple[int, ...]:
    path, distinct = node.path, profile.distinct.get(node.path, 0)
    return (
        profile.nulls[path] if profile.records else optional,
        path not in profile.keys,
        path in profile.personal,
        distinct < min(8, (profile.records - profile.invalid.total()) // 4),
        not is_identifier(path),
        node.kind not in ("string", "int", "long") or node.logical not in ("", "uuid"),
        words(path)[:1] in ([word] for word in _OWN_IDS),
        0 if is_identifier(path) else -distinct,
    )


def key_candidate(profile: SampleProfile) -> str | None:
    """An id that is never null and was not seen twice. With no records, one named like event_id."""
    ids = [
        node.path
        for node, optional in _scalars(profile.root)
        if is_identifier(node.path) and not (profile.nulls[node.path] if profile.records else optional)
    ]
    own = [path for path in ids if words(path)[0] in (*_OWN_IDS, "id")]
    unique = (path for path in (*own, *ids) if path in profile.unique)
    return next(unique if profile.records else iter(own), None)


def _reason(violation: Violation) -> str:
    """Only a message about the whole record is sure to quote no value."""
    return f"{violation.rule} in {violation.field}" if violation.field else violation.message


def _key_fields(source: DraftType, decoded: DecodedBatch) -> set[str]:
    keys = [source.keys[at] for at in decoded.rows.tolist()]
    formats = formats_of(keys[0], decoded.frame[0]) if keys and keys[0] else []
    fitting = (one for one in formats if render(one, decoded.frame).to_list() == keys)
    return {path for one in fitting for path in fields_of(one)}


def _scalars(node: Type, optional: bool = False) -> Iterator[tuple[Type, bool]]:
    """The scalar types outside any array, map or union, each with whether it may be null."""
    if node.kind == "optional":
        yield from _scalars(node.inner, True)
    elif node.kind not in ("record", "array", "map", "union", "recursion", "null") and not node.is_text:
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
