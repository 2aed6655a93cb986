"""Avro names for what people call their columns and keys."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from headrace.client.files.target import loose

_VALID = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def words(name: str) -> list[str]:
    """`customerIP4` is customer, ip, 4."""
    return [word.lower() for word in re.findall(r"[A-Z]+s\b|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)]


def is_identifier(name: str) -> bool:
    return bool({"id", "uuid", "guid", "key"} & set(words(name)[-1:]))


def type_name(name: str) -> str:
    joined = "".join(word.title() for word in words(name))
    return joined if _VALID.fullmatch(joined) else f"Record{joined}"


def field_names(written: Iterable[str]) -> dict[str, str]:
    """A valid name stays as it is."""
    names = {one: one for one in written}
    taken = {loose(one) for one in names if _VALID.fullmatch(one)}
    for one in (one for one in names if not _VALID.fullmatch(one)):
        plain = unicodedata.normalize("NFKD", one.casefold()).encode("ascii", "ignore").decode()
        name = stem = re.sub(r"^(?=\d)", "_", re.sub(r"\W+", "_", plain).strip("_")) or "field"
        for number in range(2, len(names) + 2):
            name = f"{stem}_{number}" if loose(name) in taken else name
        taken.add(loose(name))
        names[one] = name
    return names


def avro_field(written: str, name: str, kinds: list[Any], optional: bool) -> dict[str, Any]:
    """The name as written becomes an alias, by which files and JSON records still find the field."""
    field = {"name": name, "type": ["null", *kinds] if optional else kinds[0] if len(kinds) == 1 else kinds}
    return (
        field | ({"default": None} if optional else {}) | ({"aliases": [written]} if written != name else {})
    )
