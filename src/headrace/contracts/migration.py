"""One direction of a migration: how a record of one major version becomes a record of the other.

The migration between a stream's two major versions, and what keeps them from sharing one state.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import polars as pl

from headrace.config.documents import Location
from headrace.contracts.expressions import SCALAR_KINDS, FieldResolver, evaluate
from headrace.contracts.sql.compiler import compile_expression
from headrace.contracts.sql.terms import Term
from headrace.contracts.stream import Stream
from headrace.schemas.json.records import ConversionNotes, JsonConverter
from headrace.schemas.model.resolution import resolver
from headrace.schemas.model.types import NO_DEFAULT, Field, FieldError, Type, overlaps, within

#: Makes one value from the whole source record and its computed values by path. Raises Misfit.
_Make = Callable[[Any, Mapping[str, Any]], Any]

_NUMBERS = ("int", "long", "float", "double", "decimal")
#: The Avro types that take each kind of SQL value.
_TAKERS = {
    "number": (*_NUMBERS, "timestamp", "local-timestamp", "date", "time"),
    "float": _NUMBERS,
    "text": ("string", "enum", "uuid", "timestamp", "local-timestamp", "date", "time"),
    "boolean": ("boolean",),
    "null": ("null",),
    "timestamp": ("timestamp", "local-timestamp", "string"),
    "date": ("date", "string"),
    "time": ("time", "string"),
}


class Conversion:
    """One direction of a migration. It may be used only if it has no `faults`."""

    def __init__(self, way: str, source: Stream, target: Stream, expressions: Mapping[str, str]) -> None:
        self._way, self._source, self._target = way, source, target
        #: Each with its place in the pipeline.
        self.faults: list[tuple[Location, str]] = []
        #: For each field that an expression gives, the fields that it reads.
        self.reads: dict[str, set[str]] = {}
        self._terms: dict[str, Term] = {}
        self._makers: dict[str, _Make] = {}
        for name, sql in expressions.items():
            try:
                self._compile(name, sql)
            except (ValueError, pl.exceptions.PolarsError) as error:
                self._fault(f"{way}.{name} cannot be used: {str(error).splitlines()[0]}", name)
        self._make = self._record(target.schema.root)

    def convert(self, records: Sequence[Any], frame: pl.DataFrame) -> Iterator[Any]:
        """Takes records both as decoded values and as rows. Gives a Misfit for one that has no conversion."""
        columns = {path: evaluate(term, frame) for path, term in self._terms.items()}
        for row, record in enumerate(records):
            try:
                yield self._make(record, {path: values[row] for path, values in columns.items()})
            except FieldError as error:
                yield error

    def _compile(self, name: str, sql: str) -> None:
        path, names = FieldResolver(self._target, ()).path(name), FieldResolver(self._source, ())
        node = node_at(self._target.schema.root, path)
        if node is None or overlaps(path, self.reads):
            raise ValueError(f"{path} is given twice" if node else f"{path} lies in a union; give the whole")
        self.reads[path] = names.read
        term = compile_expression(sql, names.resolve)
        if term.kind in SCALAR_KINDS:
            self._terms[path], self._makers[path] = term, self._computed(term, node, names.read)
        elif moved := node_at(self._source.schema.root, sql.strip().replace('"', "")):
            self._makers[path] = self._copied(moved, node)
        else:
            raise ValueError(f"it gives {term.kind}, which can only be moved whole, by its field's name")

    def _computed(self, term: Term, node: Type, read: set[str]) -> _Make:
        contract, path = self._target.contract, node.path
        if not any((one.meaning or one.kind) in _TAKERS[term.kind] for one in node.branches):
            raise ValueError(f"it gives {term.kind}, and {path} is {node}; mend it or add a CAST")
        for one in sorted(read):
            if overlaps(one, self._source.contract.personal):
                self._require_personal(one, path)
        convert = JsonConverter(node, contract.timezones, contract.personal).convert

        def make(record: Any, computed: Mapping[str, Any]) -> Any:
            if isinstance(computed[path], ValueError):
                raise FieldError(path, "cannot be computed")
            value = convert(computed[path], notes := ConversionNotes())
            if notes.violations:
                raise FieldError(path, f"gets a value that does not fit {node}")
            return value

        (constant,) = evaluate(term, self._source.schema.empty_frame.clear(1))
        if not read:
            try:
                make(None, {path: constant})
            except FieldError as error:
                raise ValueError(f"{path} {error}") from None
        return make

    def _record(self, node: Type) -> _Make:
        fields = [(field.name, self._field(field)) for field in node.fields]
        return lambda record, computed: {name: make(record, computed) for name, make in fields}

    def _field(self, field: Field) -> _Make:
        node, path = field.type, field.type.path
        if path in self.reads:
            return self._makers.get(path, _nothing)
        source = node_at(self._source.schema.root, path)
        if overlaps(path, self.reads):
            return self._rebuilt(source, node)
        try:
            if source:
                self._require_same_meaning(path)
                return self._copied(source, node)
            if field.default is NO_DEFAULT:
                raise ValueError(f"{path} of {self._target.pipeline.schema_file} has no source")
            return lambda record, computed: field.default
        except ValueError as error:
            hint = "" if "`pii`" in str(error) else f"; give it an expression under previous.{self._way}"
            self._fault(f"{error}{hint}")
            return _nothing

    def _rebuilt(self, source: Type | None, node: Type) -> _Make:
        """A record with expressions for some of its fields. One that was null stays null."""
        make = self._record(present(node))
        if not (source and node.nullable):
            return make
        steps = source.path.split(".")
        return lambda record, computed: None if _value(record, steps) is None else make(record, computed)

    def _copied(self, source: Type, node: Type) -> _Make:
        aliases = {
            alias: field.type.path for one in node.walk() for field in one.fields for alias in field.aliases
        }
        for path in sorted(one for one in self._source.contract.personal if within(one, source.path)):
            moved = node.path + path.removeprefix(source.path)
            if moved := moved if moved in self._target.schema.paths else aliases.get(path.split(".")[-1], ""):
                self._require_personal(path, moved)
        try:
            convert, steps = resolver(source, node), source.path.split(".")
        except FieldError as error:
            raise ValueError(f"{error.path} {error}") from None

        def make(record: Any, computed: Mapping[str, Any]) -> Any:
            if (value := _value(record, steps)) is None and not node.nullable:
                raise FieldError(node.path, "is null")
            return value if value is None else convert(value)

        if len(steps) == 1 and not source.nullable:
            return lambda record, computed: convert(record[steps[0]])
        return make

    def _require_personal(self, source: str, path: str) -> None:
        if path not in self._target.contract.personal:
            raise ValueError(
                f"the personal {source} of {self._source.contract.label} would flow into {path}, which is "
                f"not personal; tag it `pii` in {self._target.pipeline.contract}"
            )

    def _require_same_meaning(self, copied: str) -> None:
        source, target = self._source.contract, self._target.contract
        for path in sorted(one for one in self._source.schema.paths if within(one, copied)):
            before, after = (
                {**one.semantics.get(path, {}), "time zone": one.timezones.get(path)}
                for one in (source, target)
            )
            for key in before:
                if None not in (before[key], after.get(key)) and before[key] != after[key]:
                    raise ValueError(
                        f"{path} would be copied as it is, though its {key} is {before[key]} in "
                        f"{source.label} and {after[key]} in {target.label}"
                    )

    def _fault(self, message: str, *name: str) -> None:
        self.faults.append((["previous", self._way, *name], message))


def present(node: Type) -> Type:
    return node.inner if node.kind == "optional" else node


def node_at(root: Type, path: str) -> Type | None:
    """The type at a path through records."""
    node: Type | None = root
    for name in path.split("."):
        node = node and next((one.type for one in present(node).fields if one.name == name), None)
    return node


def _value(record: Any, steps: list[str]) -> Any:
    for name in steps:
        record = None if record is None else record[name]
    return record


def _nothing(record: Any, computed: Mapping[str, Any]) -> None:
    """Stands for a field that has a fault."""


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
