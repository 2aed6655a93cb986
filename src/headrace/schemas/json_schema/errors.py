"""A record's verdict under one schema. A violation quotes the schema, and never a value."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.schemas.json.records import MISSING, unknown_paths
from headrace.schemas.json_schema.documents import SchemaDocument, encode
from headrace.schemas.json_schema.shapes import key_of
from headrace.schemas.model.json_data import from_json
from headrace.schemas.model.types import Type
from headrace.schemas.model.violations import Violation

_MOST_VIOLATIONS, _SHOWN = 100, 100
#: Each error takes about a kilobyte, and may hold a copy of the whole record.
_MOST_ERRORS, _MOST_COPIED_BYTES = 200_000, 2**24
_SOMEWHERE = Violation("schema", "", "the record breaks the schema, and finding where would take too long")
#: The members of an error that come from the schema.
_LIMITS = "types", "limit", "pattern", "format", "options", "expected_value", "multiple_of"
_RULES = {"backtrackLimitExceeded": "pattern", "regexEngineFailure": "pattern", "falseSchema": "not"}
_HINTS = {"date-time": ", as 2024-03-01T14:30:00Z; with no offset it needs the contract's defaultTimezone"}


class SchemaValidator:
    """Takes only texts that the kernel or `parse_record` has taken."""

    def __init__(self, document: SchemaDocument, uri: str, zoneless: bool) -> None:
        self._document, self._validator = document, document.validator(uri, zoneless)
        self.is_valid = self._validator.is_valid

    def verdicts(self, texts: list[bytes]) -> NDArray[np.bool_]:
        return np.fromiter(map(self.is_valid, texts), bool, len(texts))

    def errors(self, text: bytes) -> list[Any]:
        """Of an invalid record. Empty if listing them could take too long."""
        most = self._document.most_errors
        allowed = min(_MOST_ERRORS // (1 + text.count(b",")), _MOST_COPIED_BYTES // len(text))
        if most[-1] > allowed and most[min(_depth(text), len(most) - 1)] > allowed:
            return []
        return list(islice(self._validator.iter_errors(text), _MOST_VIOLATIONS))

    def violations(self, text: bytes, root: Type, personal: Collection[str]) -> list[Violation]:
        """Of an invalid record: the first of each keyword and field."""
        found: dict[tuple[str, str], Violation] = {}
        for error in islice(_causes(self.errors(text)), _MOST_VIOLATIONS):
            rule, details = _RULES.get(error.kind.name, error.kind.name), error.kind.as_dict()
            node, exact = _at(
                root, *error.instance_path, *([details["property"]] if rule == "required" else ())
            )
            shown = [encode(details[key]).decode()[:_SHOWN] for key in _LIMITS if key in details]
            if (
                rule.endswith("Properties") and exact and node.present.kind == "record"
            ):  # A map's keys are values.
                shown += unknown_paths(
                    [(node.present, key) for key in details.get("unexpected", ())[:10]], personal
                )
            message = f"{'the value' if exact else 'a value in it'} breaks the schema's `{rule}`"
            message += f": {', '.join(shown)}" * bool(shown) + _HINTS.get(details.get("format"), "")
            message = MISSING if rule == "required" and exact else message
            found.setdefault((rule, node.path), Violation(rule, node.path, message))
        return list(found.values()) or [_SOMEWHERE]


def _depth(text: bytes) -> int:
    depth, level = 0, [from_json(text)]
    while level := [one for each in level if type(each) in (dict, list) for one in _parts(each)]:
        depth += 1
    return depth


def _parts(value: Any) -> Any:
    return value.values() if isinstance(value, dict) else value


def meant(branches: Sequence[Sequence[Any]], depth: int) -> int | None:
    """From each branch's errors for a value at that depth, the only branch that it was meant for, if any.

    That is the one which is not just null; else which has its type; else which has its constant properties.
    """
    tests: list[Callable[[Any], bool]] = [
        lambda error: len(error.instance_path) == depth and getattr(error.kind, "types", None) == ["null"],
        lambda error: len(error.instance_path) == depth and error.kind.name == "type",
        lambda error: len(error.instance_path) == depth + 1 and error.kind.name in ("const", "enum"),
    ]
    left = list(range(len(branches)))
    for excludes in tests:
        if len(left := [at for at in left if not any(map(excludes, branches[at]))]) == 1:
            return left[0]
    return None


def _causes(errors: Iterable[Any]) -> Iterator[Any]:
    """In place of a choice that no branch fits, the errors of the branch that was meant."""
    for error in errors:
        branches = error.kind.context if error.kind.name in ("anyOf", "oneOf") else ()
        chosen = meant(branches, len(error.instance_path)) if branches and all(branches) else None
        yield from (error,) if chosen is None else _causes(branches[chosen])


def _at(node: Type, *steps: Any) -> tuple[Type, bool]:
    """The type at an instance's path, or else the nearest above it; and which of the two."""
    for step in steps:
        holders = [one for one in node.branches if one.kind in ("array", "map", "record")]
        holder = min(holders, key=lambda one: (one.kind == "array") != isinstance(step, int), default=node)
        if not (
            inside := holder.inner if holder.kind in ("array", "map") else _by_key(holder).get(str(step))
        ):
            return node, False
        node = inside
    return node, True


@lru_cache(maxsize=1024)
def _by_key(record: Type) -> dict[str, Type]:
    return {key_of(one): one.type for one in record.fields}
