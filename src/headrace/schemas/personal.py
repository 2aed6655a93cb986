"""Which paths of a schema may hold personal values, beyond those that a contract names."""

from collections.abc import Collection, Mapping

import xxhash

from headrace.schemas.types import Type, within


def holds(outer: str, personal: Collection[str]) -> bool:
    return any(within(path, outer) for path in personal)


def personal_digest(personal: Collection[str]) -> bytes:
    """Stored with a message, to say which fields it was written not to quote."""
    return xxhash.xxh3_64_hexdigest("\n".join(sorted(personal)).encode()).encode()


def with_recursions(personal: Collection[str], recursions: Mapping[str, str]) -> frozenset[str]:
    """A recursion is one value, so it is personal if the record that it repeats holds anything personal."""
    found = frozenset(personal)
    while more := {at for at, target in recursions.items() if at not in found and holds(target, found)}:
        found |= more
    return found


class Secrecy:
    """What a message may not quote of a JSON record."""

    def __init__(self, personal: Collection[str]) -> None:
        self._personal = personal
        #: A value that does not fit its field may have been meant for any other, as when columns shift.
        self.hides_misfits = bool(personal)

    def hides_keys(self, record: Type) -> bool:
        """The whole record has no path of its own, and is personal when all its fields are."""
        if not record.path:
            return all(field.type.path in self._personal for field in record.fields)
        return any(within(record.path, path) for path in self._personal)
