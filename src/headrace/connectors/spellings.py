"""The ways in which a URL or JSON spells a value, and short names for them that do not give it away."""

import re
from collections.abc import Callable
from functools import partial
from urllib.parse import quote, quote_plus

#: These fit any value, and so also one that has been rotated.
_USUAL: dict[str, Callable[[str], str]] = {
    "": str,
    "url": partial(quote, safe=""),
    "path": quote,
    "form": quote_plus,
    "twice": lambda value: quote(quote(value, safe="")),
}
_SPECIAL = re.compile(r"[^A-Za-z0-9]")


def pattern(value: str, group: str = "?:") -> str:
    """Matches each spelling."""
    return _SPECIAL.sub(lambda match: f"({group}{'|'.join(map(re.escape, _forms(match[0])))})", value)


def name_of(spelled: str, value: str) -> str:
    """A usual spelling's name, or else a digit for the form of each special character."""
    for name, usual in _USUAL.items():
        if usual(value) == spelled:
            return name
    match = re.fullmatch(pattern(value, group=""), spelled)
    assert match is not None
    pairs = zip(_SPECIAL.findall(value), match.groups(), strict=True)
    return "".join(str(_forms(character).index(form)) for character, form in pairs)


def spell(value: str, name: str) -> str:
    if name in _USUAL:
        return _USUAL[name](value)
    if len(name) != len(_SPECIAL.findall(value)):  # it has been rotated
        return _USUAL["url"](value)
    digits = iter(name)
    return _SPECIAL.sub(lambda match: _forms(match[0])[int(next(digits))], value)


def _forms(character: str) -> list[str]:
    upper = "".join(f"%{byte:02X}" for byte in character.encode())
    once, units = [upper, upper.lower()], re.findall("....", character.encode("utf-16-be").hex())
    twice = [form.replace("%", "%25") for form in once]
    escaped = ["".join(rf"\u{case(unit)}" for unit in units) for case in (str.upper, str.lower)]
    spaces = ["+", "%2B"] if character == " " else [character] * 2
    return [*once, *twice, *escaped, f"\\{character}", character, *spaces]
