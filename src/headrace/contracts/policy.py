"""Our custom property that says what becomes of fields that the contract does not list."""

from collections.abc import Iterator

import polars as pl

from headrace.contracts.consumers import NAMES
from headrace.contracts.fields import Field
from headrace.contracts.layout import Layout
from headrace.contracts.overrides import OVERRIDES
from headrace.contracts.owners import OWNER, REPAIR
from headrace.contracts.parts import Part
from headrace.documents import suggestion

_NAME = "unknownFields"
_CHOICES = ("allow", "drop", "forbid")


def unknown_fields(contract: Part, layout: Layout) -> str:
    """One of the choices. The schema object's word counts over the contract's."""
    whole, *fields = layout.properties
    for entry in (entry for prop in fields for entry in _settings(prop.part)):
        entry.fault(f"{_NAME} holds for the whole record; move it to the schema object or the contract")
    settings = [*_settings(contract), *_settings(whole.part)]
    if not settings or settings[-1].value != "forbid":
        return settings[-1].text if settings else "allow"
    if whole.part or not whole.part.is_faulty:
        listed = {prop.field.path for prop in layout.properties}
        for path in _unlisted(whole.field, listed):
            settings[-1].fault(
                f"unknown fields are forbidden, but the Avro schema has {path}; list it as a property"
            )
    return "forbid"


def _settings(holder: Part) -> list[Part]:
    found = []
    for entry in holder["customProperties"].entries():
        name, value, vendor = entry["property"], entry["value"], entry["vendor"].text.lower()
        if not name or name.text in (OWNER, REPAIR, OVERRIDES, *NAMES) or vendor not in ("", "headrace"):
            continue
        if name.text != _NAME:
            if vendor == "headrace" or suggestion(name.text, [_NAME], sure=True):
                name.fault(f"unknown custom property {name.text}; did you mean {_NAME}?")
        elif value.value in _CHOICES:
            found.append(value)
        elif not entry.is_faulty:
            hint = suggestion(value.text, _CHOICES) or "; use allow, drop or forbid"
            value.fault(f"{_NAME} cannot be {value.text}{hint}")
    for repeated in found[1:]:
        repeated.fault(f"{_NAME} is already set on line {found[0].line}; keep one")
    return found


def _unlisted(field: Field, listed: set[str]) -> Iterator[str]:
    if isinstance(field.dtype, pl.List):
        is_map = field.is_map and field.item().path not in listed
        yield from _unlisted(field.entry("value") if is_map else field.item(), listed)
    for child in map(field.child, field.children):
        yield from _unlisted(child, listed) if child.path in listed else [child.path]
