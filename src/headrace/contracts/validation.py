"""Stateless validation: every check that needs only the record itself. Nothing here does I/O.

`Validator` runs all of them, for code that has no gate. The gate's stages call the same `check_` functions
one by one, with conversion between major versions and size checks in between.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from functools import cached_property, lru_cache, reduce
from typing import Any, NamedTuple, NoReturn

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from headrace.contracts.home_key import HomeKeyExtractor, key_of
from headrace.contracts.pipeline import Geohash
from headrace.contracts.rules.rule import ARRIVED, RuleViolations
from headrace.contracts.rules.violation_table import Violations, ViolationTable
from headrace.contracts.stream import Stream
from headrace.core.clock import now_ms
from headrace.kafka import headers as h
from headrace.schemas.decoder import DecodedBatch
from headrace.schemas.model.keys import column_at
from headrace.schemas.model.types import MAX_DEPTH, Type, unrolled
from headrace.schemas.model.violations import Violation

#: By position in the batch. A record with no violation has no entry.
ViolationsByPosition = dict[int, list[Violation]]
KafkaKeys = Sequence[bytes | None]

JSON_HEADER = (h.CONTENT_TYPE, b"application/json")

_NO_HOME_KEY = Violation(
    "home_key",
    "",
    "transitions need a key that the record shares with those before it; "
    "send that as the Kafka key, or name its field as the pipeline's `home`",
)


class ValidationResult(NamedTuple):
    decoded: DecodedBatch
    errors: ViolationsByPosition
    warnings: ViolationsByPosition
    #: Each record's home key. Empty if the validator was given no `home`.
    homes: list[bytes | None]


class Validator:
    """Validates JSON records as the gate would, but for duplicates, transitions and rate limits."""

    def __init__(self, stream: Stream, schema_id: int = 0, home: HomeKeyExtractor | None = None) -> None:
        """`schema_id` frames the values in `decoded.encoded`. Without `home`, keys are not checked."""
        self._stream, self._home = stream, home
        self._decoder = stream.decoder(schema_id, no_schema_lookup)

    def decode(self, values: Sequence[bytes]) -> DecodedBatch:
        return self._decoder.decode(values, [[JSON_HEADER]] * len(values))

    def validate(
        self, values: Sequence[bytes], keys: KafkaKeys = (), *, schema_only: bool = False
    ) -> ValidationResult:
        """With `schema_only`, as under `mode: observe`, only a record that does not decode has errors."""
        stream, home, decoded = self._stream, self._home, self.decode(values)
        homes = home.keys(decoded, keys) if home else []
        found: list[tuple[Violations, ...]] = [(decoded.violations, {})]
        if not schema_only:
            found += [check_rules(stream, decoded), (check_coordinates(stream.pipeline.geohash, decoded), {})]
            found += [check_keys(stream, home, decoded, keys, homes)] if home else []
        errors, warnings = (
            reduce(ViolationTable.extend, each, ViolationTable()) for each in zip(*found, strict=True)
        )
        return ValidationResult(decoded, dict(errors.items()), dict(warnings.items()), homes)


def no_schema_lookup(ref: object) -> NoReturn:
    """The schema look-up for a decoder that reads only JSON."""
    raise AssertionError("JSON names no schema")


def check_rules(
    stream: Stream, decoded: DecodedBatch, times: NDArray[np.int64] | None = None
) -> RuleViolations:
    """The contract's errors and warnings. `times` are the arrival times by position; the default is now."""
    found = RuleViolations(ViolationTable(), ViolationTable())
    for own, records in zip(stream.types, decoded.types, strict=True):
        for table, more in zip(found, _check_type(own, records, times), strict=True):
            table.extend(more)
    return found


def _check_type(stream: Stream, decoded: DecodedBatch, times: NDArray[np.int64] | None) -> RuleViolations:
    arrived = np.full(len(decoded.rows), now_ms()) if times is None else times[decoded.rows]

    def violations_in(frame: pl.DataFrame) -> list[ViolationTable]:
        found = stream.rules.validate(frame.hstack([pl.Series(ARRIVED, arrived)]), decoded.rows)
        return [_without_reported(violations, decoded) for violations in found]

    errors, warnings = violations_in(decoded.columns(stream.rules.columns))
    if decoded.defaulted:  # A consumer with the pipeline's schema reads an enum's default instead.
        for known, more in zip((errors, warnings), violations_in(decoded.resolved), strict=True):
            known.extend(more.without(known, lambda one, kind: one[:2] == kind))
    if stream.contract.forbids_unknown:
        for position, paths in decoded.unknown.items():
            message = f"the contract forbids fields that it does not list: {', '.join(paths)}"
            errors.append(position, [Violation(stream.rule_name("unknownFields"), "", message)])
    return RuleViolations(errors, warnings)


def _without_reported(found: ViolationTable, decoded: DecodedBatch) -> ViolationTable:
    """Leaves out rules on a field that did not decode: it is null in the frame, and is reported already."""
    if not (found and decoded.violations):
        return found
    return found.without(
        decoded.violations,
        lambda one, kind: one.field == kind[1] and (one.rule == kind[0] or "[]" not in one.field),
    )


def check_coordinates(geohash: Geohash | None, decoded: DecodedBatch) -> ViolationsByPosition:
    """Errors for a latitude or longitude that is out of range."""
    errors: ViolationsByPosition = defaultdict(list)
    for violation, outside in coordinate_rules(geohash):
        column = decoded.columns([violation.field])
        for position in decoded.rows[column.select(outside).to_series().to_numpy()].tolist():
            errors[position].append(violation)
    return errors


def coordinate_rules(geohash: Geohash | None) -> Iterator[tuple[Violation, pl.Expr]]:
    """For each axis, its violation and the rows that have it."""
    axes = ((geohash.lat, "latitude", 90.0), (geohash.lon, "longitude", 180.0)) if geohash else ()
    for path, name, bound in axes:
        outside = (column_at(path).cast(pl.Float64).abs() > bound).fill_null(False)
        yield Violation("geohash", path, f"a {name} lies between -{bound:g} and {bound:g}"), outside


def check_keys(
    stream: Stream, home: HomeKeyExtractor, decoded: DecodedBatch, keys: KafkaKeys, homes: KafkaKeys
) -> tuple[ViolationsByPosition, ViolationsByPosition]:
    """Errors and warnings for keys under which tombstones or transitions would not find their state."""
    if stream.pipeline.tombstones == "pass" and home.fields:
        # Or its tombstone would go to another slot, and a row that came back would seem a duplicate.
        wrong = Violation("key", home.fields[0], "the Kafka key must be the primary key, as text")
        pairs = enumerate(zip(keys, homes, strict=True))
        found = {at: [wrong] for at, (key, own) in pairs if None not in (key, own) and key != own}
        return stream.typed(decoded, found), {}
    errors: ViolationsByPosition = {}
    warnings: ViolationsByPosition = {}
    for own, records in zip(stream.types, decoded.types, strict=True):
        is_error = any(rule.severity == "error" for rule in own.contract.transitions)
        (errors if is_error else warnings).update(_without_home(own, home, records, homes))
    return stream.typed(decoded, errors), stream.typed(decoded, warnings)


def _without_home(
    stream: Stream, home: HomeKeyExtractor, decoded: DecodedBatch, homes: KafkaKeys
) -> ViolationsByPosition:
    contract = stream.contract
    never_null = home.fields and set(home.fields) <= {*contract.partitioned, *contract.primary_key}
    if never_null or not contract.transitions:
        return {}
    violation = _NO_HOME_KEY
    if home.fields:
        violation = Violation("home_key", home.fields[0], "transitions go by this field, and it is null")
    # A home key that no other record can have is as useless as none.
    owns, primary = pl.Series(homes, dtype=pl.Binary).gather(decoded.rows), contract.primary_key
    useless = owns.is_null()
    if primary and not stream.moves_within_primary_key:
        useless |= owns.eq_missing(key_of(decoded.columns(primary), primary))
    return {position: [violation] for position in decoded.rows[useless.to_numpy()].tolist()}


def as_json(root: Type, record: object) -> tuple[bytes, list[Violation]]:
    """A record of Python values as JSON, empty if it has none, and the errors that the JSON would hide."""
    errors: dict[Violation, None] = {}
    try:
        text = _ENCODER.encode(record)
        _expected_types(root).check(record, 0, errors)
        return text, list(errors)
    except (UnicodeEncodeError, RecursionError):
        return b"", [Violation("type", "", "the record holds itself, or text that is not Unicode")]
    except TypeError as error:
        return b"", [Violation("type", "", str(error))]
    except ValueError:
        return b"", [
            Violation("type", "", "the record holds a Decimal that is not finite, or too long a number")
        ]


def _builtin(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"a value of the class {type(value).__name__} cannot be written")


_ENCODER = msgspec.json.Encoder(decimal_format="number", enc_hook=_builtin)


class _ExpectedTypes:
    """The types that a value may be meant for. JSON would hide a NaN as null, and bytes as text."""

    def __init__(self, *nodes: Type) -> None:
        self._path = nodes[0].path if nodes else None
        self._types = types = [unrolled(branch) for node in nodes for branch in node.branches]
        binary = [one.kind in ("bytes", "fixed") and not one.logical for one in types if one.kind != "null"]
        self._takes_text = not (binary and all(binary))
        self._takes_bytes = any(binary) and not any(one.kind == "string" and not one.logical for one in types)

    def check(self, value: Any, depth: int, errors: dict[Violation, None]) -> None:
        if self._path is None or depth > MAX_DEPTH:
            return
        if isinstance(value, (float, np.floating, Decimal)):
            if not math.isfinite(value):
                message = "the value is not a finite number; send None for one that is missing"
                errors[Violation("type", self._path, message)] = None
        elif isinstance(value, (dict, Mapping)):
            fields, map_values = self._members
            for key, item in value.items():
                kind, expected = type(item), fields.get(key, map_values)
                if not (expected._takes_text if kind is str else kind in _NEVER_HIDDEN):
                    expected.check(item, depth + 1, errors)
        elif isinstance(value, list | tuple | set):
            for item in value:
                self._items.check(item, depth + 1, errors)
        elif isinstance(value, str) and not self._takes_text:
            errors[Violation("type", self._path, "the value is text, and the field takes bytes")] = None
        elif isinstance(value, bytes | bytearray) and not self._takes_bytes:
            message = "the value is bytes, which would be read as text; decode it"
            errors[Violation("type", self._path, message)] = None

    @cached_property
    def _members(self) -> tuple[dict[str, "_ExpectedTypes"], "_ExpectedTypes"]:
        """For each name or alias of a field, and for any other key."""
        map_values, by_name = [one.inner for one in self._types if one.kind == "map"], defaultdict(list)
        for field in (field for one in self._types for field in one.fields):
            for name in {field.name, *field.aliases}:
                by_name[name].append(field.type)
        fields = {name: _expected_types(*nodes, *map_values) for name, nodes in by_name.items()}
        return fields, _expected_types(*map_values)

    @cached_property
    def _items(self) -> "_ExpectedTypes":
        return _expected_types(*(one.inner for one in self._types if one.kind == "array"))


_NEVER_HIDDEN = frozenset({int, bool, type(None), datetime})
_expected_types = lru_cache(maxsize=4096)(_ExpectedTypes)
