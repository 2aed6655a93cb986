"""What the registry holds: the sum of the changes in its log."""

from dataclasses import dataclass

import msgspec

from headrace.local.registry.faults import Code, Fault
from headrace.local.registry.schema import Schema


class Registered(msgspec.Struct, tag="registered"):
    """Id and version follow from the log's order, so a write that lands late cannot reuse either."""

    subject: str
    guid: str
    schema: Schema


class Deleted(msgspec.Struct, tag="deleted"):
    subject: str
    versions: list[int]
    permanent: bool


class Configured(msgspec.Struct, tag="configured"):
    """No subject stands for the whole registry, and no level for the default."""

    subject: str | None
    level: str | None


Change = Registered | Deleted | Configured


@dataclass
class Version:
    subject: str
    number: int
    id: int
    guid: str
    schema: Schema
    deleted: bool = False


class Catalog:
    def __init__(self) -> None:
        self.levels: dict[str | None, str] = {}
        self._subjects: dict[str, list[Version]] = {}
        self._first: dict[str, tuple[int, Schema]] = {}

    def apply(self, change: Change) -> None:
        match change:
            case Registered():
                self._register(change)
            case Deleted():
                self._delete(change)
            case Configured(subject, None):
                self.levels.pop(subject, None)
            case Configured(subject, str(level)):
                self.levels[subject] = level

    @property
    def highest_id(self) -> int:
        return len(self._first)

    def level(self, subject: str | None) -> str:
        return self.levels.get(subject) or self.levels.get(None, "BACKWARD")

    def everything(self, *, deleted: bool = False) -> list[Version]:
        return [version for name in sorted(self._subjects) for version in self.history(name, deleted=deleted)]

    def history(self, subject: str, *, deleted: bool = False) -> list[Version]:
        """Oldest first, and empty for an unknown subject."""
        return [version for version in self._subjects.get(subject, ()) if deleted or not version.deleted]

    def versions(self, subject: str, *, deleted: bool = False) -> list[Version]:
        if versions := self.history(subject, deleted=deleted):
            return versions
        raise Fault(Code.NO_SUBJECT, f"Subject '{subject}' not found.")

    def version(self, subject: str, number: int, *, deleted: bool = False) -> Version:
        """Number -1 is the latest."""
        for version in reversed(self.versions(subject, deleted=deleted)):
            if number in (-1, version.number):
                return version
        raise Fault(Code.NO_VERSION, f"Version {number} not found.")

    def find(self, subject: str, guid: str, *, deleted: bool = False) -> Version | None:
        history = reversed(self.history(subject, deleted=deleted))
        return next((version for version in history if version.guid == guid), None)

    def uses(self, ref: int | str) -> list[Version]:
        """The versions, deleted ones too, with this id or GUID."""
        if uses := [
            version for version in self.everything(deleted=True) if ref in (version.id, version.guid)
        ]:
            return uses
        raise Fault(Code.NO_SCHEMA, f"Schema {ref} not found")

    def referrers(self, target: Version) -> list[int]:
        ids = {
            version.id
            for version in self.everything()
            for reference in version.schema.references or ()
            if (reference.subject, reference.version) == (target.subject, target.number)
        }
        return sorted(ids)

    def _register(self, change: Registered) -> None:
        if self.find(change.subject, change.guid):
            return
        schema_id, schema = self._first.setdefault(change.guid, (len(self._first) + 1, change.schema))
        versions = self._subjects.setdefault(change.subject, [])
        number = versions[-1].number + 1 if versions else 1
        versions.append(Version(change.subject, number, schema_id, change.guid, schema))

    def _delete(self, change: Deleted) -> None:
        for version in self.history(change.subject, deleted=True):
            if version.number in change.versions:
                version.deleted = True
                if change.permanent:
                    self._subjects[change.subject].remove(version)
        if not self.history(change.subject):
            self.levels.pop(change.subject, None)
