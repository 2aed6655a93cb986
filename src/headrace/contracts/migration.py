"""The migration between a stream's two major versions, and what keeps them from sharing one state."""

from collections.abc import Iterator

from headrace.contracts.conversion import Conversion, node_at, present
from headrace.contracts.stream import Stream
from headrace.documents import Location
from headrace.schemas.types import Type, overlaps


class Migration:
    """Of a stream that has a previous version."""

    def __init__(self, stream: Stream) -> None:
        assert stream.previous and stream.pipeline.previous
        self._new, self._old, self._settings = stream, stream.previous, stream.pipeline.previous
        self.up = Conversion("up", self._old, stream, self._settings.up)
        self.down = Conversion("down", stream, self._old, self._settings.down)

    def faults(self) -> Iterator[tuple[Location, str]]:
        old, new = self._old, self._new
        if old.major >= new.major:
            message = f"{old.contract.label} must be of an earlier major version than {new.contract.label}"
            yield ["previous", "contract"], message
        yield from self.up.faults + self.down.faults
        yield from self._key_faults()
        yield from self._state_faults()
        twins = old.schema.outline == new.schema.outline and (self.up.reads or self.down.reads)
        if twins and "unmarked" not in self._settings.model_fields_set:
            yield (
                ["previous", "schema"],
                (
                    "the two schemas are alike, so only the header headrace.version tells their records "
                    "apart. Rename the changed field; or have new producers set that header, and write "
                    "`unmarked: previous`"
                ),
            )

    def _key_faults(self) -> Iterator[tuple[Location, str]]:
        """One state serves both versions, so a record must have the same identity and home in each."""
        old, new = self._old.contract, self._new.contract
        # Without `home`, a stream may have been applied with any `partitioned` as its home.
        said = self._new.pipeline.home
        homes = (self._old.home, self._new.home) if said else (old.partitioned, new.partitioned)
        for what, before, after in (
            ("primary key", old.primary_key, new.primary_key),
            ("home" if said else "partitioned field", *homes),
        ):
            if before != after:
                was, now = (", ".join(paths) or "none" for paths in (before, after))
                yield ["previous", "contract"], f"the {what} changes from {was} to {now}; start a new stream"
        for path in filter(None, (*new.primary_key, *homes[1], self._new.pipeline.dedupe.version)):
            types = {node and str(present(node)) for node in self._nodes(path)}
            changed = len(types) > 1 and types != {"int", "long"}
            if changed or overlaps(path, self.up.reads | self.down.reads):
                yield (
                    ["previous"],
                    f"{path} identifies or places a record, so it must be the same in both versions",
                )

    def _state_faults(self) -> Iterator[tuple[Location, str]]:
        remembered = {rule.path for rule in self._old.contract.transitions}
        for path in {rule.path for rule in self._new.contract.transitions} & self.up.reads.keys():
            if remembered & {path, *self.up.reads[path]}:
                yield (
                    ["previous", "up", path],
                    (
                        f"the transitions of {path} would lose the state that each key is in; keep the "
                        "field's name and values as they were"
                    ),
                )

    def _nodes(self, path: str) -> list[Type | None]:
        return [node_at(one.schema.root, path) for one in (self._old, self._new)]
