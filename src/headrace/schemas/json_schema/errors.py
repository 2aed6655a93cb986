"""The validator's errors as violations. They quote the schema, and never a value."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from headrace.schemas.json.records import MISSING, unknown_paths
from headrace.schemas.json_schema.documents import encode
from headrace.schemas.json_schema.shapes import key_of
from headrace.schemas.model.types import Type
from headrace.schemas.model.violations import Violation

_MOST_ERRORS, _SHOWN = 100, 100
#: The members of an error that come from the schema.
_LIMITS = "types", "limit", "pattern", "format", "options", "expected_value", "multiple_of"
_RULES = {"falseSchema": "not", "backtrackLimitExceeded": "pattern", "regexEngineFailure": "pattern"}
_HINTS = {"date-time": ", as 2024-03-01T14:30:00Z; with no offset it needs the contract's defaultTimezone"}


def violations_of(root: Type, errors: Iterable[Any], personal: Collection[str]) -> list[Violation]:
    """The first of each keyword and field."""
    found: dict[tuple[str, str], Violation] = {}
    for error in islice(_causes(errors), _MOST_ERRORS):
        rule, details = _RULES.get(error.kind.name, error.kind.name), error.kind.as_dict()
        node, exact = _at(root, error.instance_path + ([details["property"]] if rule == "required" else []))
        if (rule, node.path) in found:
            continue
        shown = [encode(details[key]).decode()[:_SHOWN] for key in _LIMITS if key in details]
        if rule in ("additionalProperties", "unevaluatedProperties") and exact:
            shown = _key_paths(node, details["unexpected"][:10], personal)
        message = f"{'the value' if exact else 'a value in it'} breaks the schema's `{rule}`"
        message += f": {', '.join(shown)}" * bool(shown) + _HINTS.get(details.get("format"), "")
        found[rule, node.path] = Violation(
            rule, node.path, MISSING if rule == "required" and exact else message
        )
    return list(found.values())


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


def _at(node: Type, steps: list[Any]) -> tuple[Type, bool]:
    """The type at an instance's path, or else the nearest above it; and which of the two."""
    for step in steps:
        kinds = ("array",) if isinstance(step, int) else ("record", "map")
        holder = next((one for one in node.branches if one.kind in kinds), node)
        inside = [one.type for one in holder.fields if key_of(one) == str(step)]
        if not (inside := [holder.inner] if holder.kind in ("array", "map") else inside):
            return node, False
        node = inside[0]
    return node, True


def _key_paths(node: Type, keys: list[str], personal: Collection[str]) -> list[str]:
    """The keys of a map are values."""
    record = node.present
    return [*unknown_paths([(record, key) for key in keys], personal)] if record.kind == "record" else []
