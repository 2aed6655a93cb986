"""Our rule for the moves that a field may make from one record of a home key to the next."""

from collections.abc import Iterator

import polars as pl

from headrace.config.documents import suggestion
from headrace.contracts.odcs.node import YamlNode, known_keys, length_ms
from headrace.contracts.odcs.properties import Property, RecordLayout, subject
from headrace.contracts.rules.rule import Severity, Transitions
from headrace.core.errors import Finding

_LIFETIME_MS = 30 * 86_400_000


def transitions(
    settings: YamlNode, holder: Property, layout: RecordLayout, name: str, severity: Severity
) -> Transitions | None:
    """None if the rule was reported as faulty."""
    known_keys(settings, ("field", "first", "moves", "lifetime"))
    lifetime, table = length_ms(settings["lifetime"]), settings["moves"]
    if not (isinstance(table.value, dict) and table.value):
        if table or not settings.is_faulty:
            table.fault("transitions needs moves; write them like {CREATED: [PAID], PAID: [SHIPPED]}")
        return None
    prop = subject(settings, holder, layout)
    if not prop or not _can_move(prop, settings):
        return None
    states = _StateReader(prop)
    first = frozenset(states.listed(settings["first"]))
    if settings["first"].value == []:
        settings["first"].fault("first is empty, so no record could pass; list a state, or leave it out")
    moves = {
        (before, after)
        for key in table.value
        for before in states.of_key(key, table[key])
        for after in states.listed(table[key])
    }
    return Transitions(
        name=name,
        path=prop.field.path,
        first=first or frozenset(states.places),
        moves=frozenset(moves),
        lifetime_ms=lifetime or _LIFETIME_MS,
        severity=severity,
        states=states.places,
    )


def _can_move(prop: Property, settings: YamlNode) -> bool:
    field = prop.field
    if field.scope or not (field.dtype in (pl.String, pl.Boolean) or field.dtype.is_integer()):
        settings.fault(f"{field.path} must be text, an integer or a boolean, outside any array or map")
        return False
    return True


class _StateReader:
    """Reads the states that a rule names, each as the text of a key, and notes where."""

    def __init__(self, prop: Property) -> None:
        self.places: dict[str, Finding] = {}
        self._field = prop.field
        self._enum = [self._text(entry["value"].text) for entry in prop.part["enum"].entries()]

    def listed(self, part: YamlNode) -> Iterator[str]:
        """A lone state needs no brackets."""
        for one in part.each() if isinstance(part.value, list) else filter(None, [part]):
            if one and not isinstance(one.value, list | dict):
                yield from self._state(one.text, one)
            else:
                one.fault("expected a state, or a list of them such as [PAID, CANCELLED]")

    def of_key(self, key: object, part: YamlNode) -> Iterator[str]:
        if self._field.dtype == pl.String and not isinstance(key, str):
            part.fault(f"YAML reads this state as {key}, which is not text; put it in quotes")
        else:
            yield from self._state(str(key), part)

    def _state(self, written: str, part: YamlNode) -> Iterator[str]:
        state, path = self._text(written), self._field.path
        if state is None:
            part.fault(f"{written} is not a value that {path} can have; remove it")
        elif self._enum and state not in self._enum:
            hint = suggestion(state, filter(None, self._enum)) or "; add it there, or remove it here"
            part.fault(f"{written} is not in the enum of {path}{hint}")
        else:
            self.places.setdefault(state, part.report.document.finding(part.location, ""))
            yield state

    def _text(self, written: str) -> str | None:
        if self._field.dtype == pl.Boolean:
            return written.lower() if written.lower() in ("true", "false") else None
        try:
            return str(int(written)) if self._field.dtype.is_integer() else written
        except ValueError:
            return None
