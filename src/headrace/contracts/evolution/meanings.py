"""Changes that leave the bytes as they were: what a field means, and what identifies a record."""

from collections.abc import Iterator

from headrace.contracts.consumers import SEMANTICS, custom
from headrace.contracts.evolution.changes import BOTH, CONSUMERS, Change, Weight
from headrace.contracts.evolution.version import Version
from headrace.contracts.parts import Part

_UTC = ("UTC", "Etc/UTC", "GMT", "Etc/GMT", "Zulu", "Universal")
_NEW_FIELD = "put the new meaning in a new field"


def meaning_changes(old: Version, new: Version) -> Iterator[Change]:
    for path in sorted(old.types.keys() & new.types.keys()):
        yield from _semantics(old, new, path)
        before, after = _zone(old, path), _zone(new, path)
        if before != after:
            message = f"the time zone of {path} goes from {before} to {after}"
            yield Change(Weight.BREAKING, "meaning", new.place(path), message, _NEW_FIELD, BOTH, path)


def key_changes(old: Version, new: Version) -> Iterator[Change]:
    # The first `home` of a stream may answer the gate's question. Only `apply` can tell.
    answers = new.stream.pipeline.home and not (old.stream.pipeline.home or old.stream.home)
    for kind, title, before, after in (
        ("identity", "primary key", old.contract.primary_key, new.contract.primary_key),
        ("partitioning", "home key", old.stream.home, () if answers else new.stream.home),
    ):
        if before != after:
            message = f"the {title} goes from {', '.join(before) or 'none'} to {', '.join(after) or 'none'}"
            place = new.place(next((path for path in after if path not in before), ""))
            yield Change(Weight.BREAKING, kind, place, message, "keep it, or start another stream", BOTH)
    if old.contract.id != new.contract.id:
        message, place = f"the contract's id was {old.contract.id}", new.contract.source["id"].place
        yield Change(
            Weight.BREAKING, "rename", place, message, "keep the id, which labels records", CONSUMERS
        )


def _semantics(old: Version, new: Version, path: str) -> Iterator[Change]:
    before, after, title = _stated(old, path), _stated(new, path), path or "the record"
    for key, was in before.items():
        now = after.get(key)
        if now is None or _plain(now.value) != _plain(was.value):
            stated = now.text if now else "unstated"
            message = f"the meaning of {title} changes: {key} goes from {was.text} to {stated}"
            place = now.place if now else new.place(path)
            yield Change(Weight.BREAKING, "meaning", place, message, _NEW_FIELD, BOTH, path)
    for key in sorted(after.keys() - before.keys()):
        yield Change(Weight.SAFE, "meaning", after[key].place, f"{title} now states its {key}", field=path)


def _stated(version: Version, path: str) -> dict[str, Part]:
    holders = [version.properties[path].part] if path in version.properties else []
    stated: dict[str, Part] = {}
    for holder in holders if path else [version.contract.source, *holders]:
        whole = custom(holder, SEMANTICS)
        if isinstance(whole.value, dict):
            stated |= {str(key).casefold(): whole[key] for key in whole.value}
        elif whole:
            stated[SEMANTICS] = whole
    return stated


def _plain(value: object) -> object:
    """Order counts, as in [lat, lon], and so does case in a unit's symbol: MiB/s is not Mib/s."""
    if isinstance(value, dict):
        return {str(key).casefold(): _plain(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_plain(inner) for inner in value]
    text = " ".join(str(value).split())
    return " ".join(word.casefold() if _is_word(word, text) else word for word in text.split())


def _is_word(word: str, text: str) -> bool:
    if not word.replace("_", "").replace("-", "").strip(".,").isalpha():
        return False
    one_case = word.islower() or word.isupper()
    return (one_case and len(word) >= 3) or (word.istitle() and len(word) >= 3 and len(text) > 4)


def _zone(version: Version, path: str) -> str:
    zone = version.contract.timezones.get(path, "UTC")
    return "UTC" if zone in _UTC else zone
