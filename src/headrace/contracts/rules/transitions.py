"""`transitions: {moves: {CREATED: [PAID]}}`: how a field may change between the records of a home key."""

from collections.abc import Iterator

import polars as pl

from headrace.config.documents import suggestion
from headrace.contracts.odcs.node import YamlNode
from headrace.contracts.odcs.properties import FrameField, Property
from headrace.contracts.rules.rule import RECORD_TYPE, RuleDefinition, Transitions
from headrace.core.errors import Finding

_DEFAULT_LIFETIME_MS = 30 * 86_400_000


def compile_transitions(rule: RuleDefinition) -> Iterator[Transitions]:
    settings, table = rule.settings, rule.settings["moves"]
    settings.check_keys(("field", "first", "moves", "lifetime"))
    lifetime = settings["lifetime"].duration_ms() or _DEFAULT_LIFETIME_MS
    if not (isinstance(table.value, dict) and table.value):
        if table or not settings.is_faulty:
            table.fault("transitions needs moves; write them like {CREATED: [PAID], PAID: [SHIPPED]}")
        return
    if not (prop := _record_type(rule) if settings["field"].text == RECORD_TYPE else rule.subject()):
        return
    field, states = prop.field, _StateReader(prop)
    if field.scope or not (field.dtype in (pl.String, pl.Boolean) or field.dtype.is_integer()):
        settings.fault(f"{field.path} must be text, an integer or a boolean, outside any array or map")
        return
    listed_first = frozenset(states.listed(settings["first"]))
    if settings["first"].value == []:
        settings["first"].fault("first is empty, so no record could pass; list a state, or leave it out")
    sources = ((state, table[key]) for key in table.value for state in states.of_key(key, table[key]))
    moves = frozenset((before, after) for before, targets in sources for after in states.listed(targets))
    first = listed_first or frozenset(states.places)
    yield Transitions(rule.name, field.path, first, moves, lifetime, rule.severity, states.places)


def _record_type(rule: RuleDefinition) -> Property:
    """The record's type as a text field. Its states are checked once the stream's types are known."""
    nothing = rule.settings.with_value(None)
    return Property(nothing, FrameField(RECORD_TYPE, pl.String(), pl.lit(None)), "string", nothing)


class _StateReader:
    """Reads the states that a rule names, reports those that the field cannot have, and notes their lines."""

    def __init__(self, prop: Property) -> None:
        self.places: dict[str, Finding] = {}
        self._field = prop.field
        self._enum = [self._key_text(entry["value"].text) for entry in prop.node["enum"].entries()]

    def listed(self, node: YamlNode) -> Iterator[str]:
        for one in node.as_list():
            if one and not isinstance(one.value, list | dict):
                yield from self._state(one.text, one)
            else:
                one.fault("expected a state, or a list of them such as [PAID, CANCELLED]")

    def of_key(self, key: object, node: YamlNode) -> Iterator[str]:
        if self._field.dtype == pl.String and not isinstance(key, str):
            node.fault(f"YAML reads this state as {key}, which is not text; put it in quotes")
        else:
            yield from self._state(str(key), node)

    def _state(self, written: str, node: YamlNode) -> Iterator[str]:
        state, path = self._key_text(written), self._field.path
        if state is None:
            node.fault(f"{written} is not a value that {path} can have; remove it")
        elif self._enum and state not in self._enum:
            hint = suggestion(state, filter(None, self._enum)) or "; add it there, or remove it here"
            node.fault(f"{written} is not in the enum of {path}{hint}")
        else:
            self.places.setdefault(state, node.place)
            yield state

    def _key_text(self, written: str) -> str | None:
        if self._field.dtype == pl.Boolean:
            return written.lower() if written.lower() in ("true", "false") else None
        try:
            return str(int(written)) if self._field.dtype.is_integer() else written
        except ValueError:
            return None
