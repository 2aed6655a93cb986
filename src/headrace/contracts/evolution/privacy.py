"""Personal data that would lose its protection."""

from collections.abc import Iterator, Mapping

from headrace.contracts.evolution.changes import Change, Weight
from headrace.contracts.evolution.version import Version
from headrace.contracts.personal import outermost
from headrace.contracts.privacy_labels import is_personal_class

_PEOPLE = ("data subjects",)
_CLASSES = ("public", "internal", "confidential", "restricted")


def privacy_changes(old: Version, new: Version, renamed: Mapping[str, str]) -> Iterator[Change]:
    before, after = old.contract.personal, new.contract.personal
    shed = [renamed.get(path, path) for path in before]
    for path in outermost([path for path in shed if path in new.types and path not in after]):
        message, fix = f"{path} is no longer personal, so its values would be shown", "keep its tag"
        yield Change(Weight.REFUSED, "privacy", new.place(path), message, fix, _PEOPLE, path)
    for path in outermost([path for path in after - before if path in old.types]):
        weight = Weight.RISKY if new.stream.pipeline.masked else Weight.SAFE
        yield Change(weight, "privacy", new.place(path), f"{path} is personal now", field=path)
    for path in sorted(old.properties.keys() & new.types.keys()):
        was, now = _class(old, path), _class(new, path)
        if was and now is not None and now < was and (path in after) == (path in before):
            message = f"{path} is no longer classified {_CLASSES[was]}"
            yield Change(
                Weight.BREAKING, "privacy", new.place(path), message, "keep its classification", _PEOPLE, path
            )


def _class(version: Version, path: str) -> int | None:
    """None for a personal classification of the user's own, whose rank is not known."""
    written = version.properties[path].part["classification"].text if path in version.properties else ""
    if written.lower() in _CLASSES:
        return _CLASSES.index(written.lower())
    return None if is_personal_class(written) else 0
