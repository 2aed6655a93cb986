"""Paths into JSON: `geometry.coordinates[0]`, `edges[*].node`, `@odata.nextLink`, `meta["a.b"]`."""

import re
from collections.abc import Callable
from functools import lru_cache
from types import EllipsisType
from typing import Annotated, Any

from pydantic import AfterValidator

MISSING: Any = object()

PathStep = str | int | EllipsisType
_STEP = re.compile(r"""\[(-?\d+)\]|\[(\*)\]|\["([^"]*)"\]|\['([^']*)'\]|(?:^|\.)([^.\[\]]+)""")


@lru_cache(maxsize=1024)
def steps(path: str) -> tuple[PathStep, ...]:
    """Raises ValueError unless `path` is well formed. `$` is the whole value."""
    text = re.sub(r"^\$(?=$|[.\[])", "", path)
    matches = list(_STEP.finditer(text))
    if not path or "".join(match[0] for match in matches) != text:
        raise ValueError(f'{path!r} is not a path; write one like data.rows, point[0] or meta["a.b"]')
    return tuple(int(m[1]) if m[1] else ... if m[2] else m[3] or m[4] or m[5] or "" for m in matches)


def find(value: Any, path: str, default: Any = None) -> Any:
    found = _follow(value, steps(path))
    return default if found is MISSING else found


def getter(path: str) -> Callable[[Any], Any]:
    """`find` for a path that is used on every item."""
    route = steps(path)
    if len(route) == 1 and isinstance(name := route[0], str):
        return lambda value: value.get(name) if type(value) is dict else find(value, path)
    return lambda value: None if (found := _follow(value, route)) is MISSING else found


def is_path_of_names(path: str) -> bool:
    try:
        return {type(step) for step in steps(path)} == {str}
    except ValueError:
        return False


def set_at(body: dict[str, Any], path: str, value: Any) -> None:
    """Sets `value` at a path of names, making the objects on the way."""
    *parents, name = map(str, steps(path))
    for parent in parents:
        if not isinstance(body.get(parent), dict):
            body[parent] = {}
        body = body[parent]
    body[name] = value


def _follow(value: Any, route: tuple[PathStep, ...]) -> Any:
    for at, step in enumerate(route):
        if isinstance(value, dict):
            if step not in value:
                return _follow_dotted_name(value, route[at:])
            value = value[step]
        elif not isinstance(value, list):
            return MISSING
        elif step is ...:
            found = (_follow(each, route[at + 1 :]) for each in value)
            return [None if each is MISSING else each for each in found]
        elif str(step).removeprefix("-").isdecimal() and -len(value) <= int(step) < len(value):
            value = value[int(step)]
        else:
            return MISSING
    return value


def _follow_dotted_name(value: dict[str, Any], route: tuple[PathStep, ...]) -> Any:
    for length in range(2, len(route) + 1):
        if (name := ".".join(map(str, route[:length]))) in value:
            return _follow(value[name], route[length:])
    return MISSING


def _checked(path: str) -> str:
    steps(path)
    return path


JsonPath = Annotated[str, AfterValidator(_checked)]
