"""A stream: its pipeline, schema and contract, and the checks that they fit one another."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from itertools import chain

import polars as pl

from headrace.config.documents import Location, suggestion
from headrace.config.units import milliseconds
from headrace.contracts.change_events import for_events
from headrace.contracts.contract import Contract
from headrace.contracts.odcs.properties import Property
from headrace.contracts.pipeline import LIMIT_SCOPES, Pipeline
from headrace.contracts.rules.objectives import Counterpart
from headrace.contracts.rules.rule import RuleSet
from headrace.core.errors import ConfigError, Finding, InvalidFiles
from headrace.schemas.debezium.decoder import ChangeDecoder
from headrace.schemas.debezium.masks import TableMask
from headrace.schemas.debezium.records import SourceTable
from headrace.schemas.debezium.rows import RowSchema
from headrace.schemas.decoder import DecodedBatch, Decoder
from headrace.schemas.format import JsonOptions, RecordSchema, SchemaLookup
from headrace.schemas.masks import Mask
from headrace.schemas.model.keys import column_at
from headrace.schemas.model.types import overlaps, within
from headrace.schemas.model.violations import Violation
from headrace.schemas.reader_types import ReaderType, typed_rule

#: What is wrong with a pipeline file: for each fault, the path of its key and a message.
PipelineFaults = Iterator[tuple[Location, str]]

#: The id of a stream's schema, or of each type's by its name. A manifest's `ids` is one.
SchemaIds = int | Mapping[str, int]

#: The usual names of time partitions that are stored as text or integers.
_PERIOD = re.compile(
    r"((^|[._])(dt|ds|year|quarter|month|week|day|hour|yyyymm(dd)?)|(?<!up|li)(?<!candi)(?<!man)date)(_?key)?$"
)
#: What a pipeline's key may require of the field that it names, by its text in the error message.
_FIELD_TYPES: dict[str, Callable[[pl.DataType], bool]] = {
    "a timestamp or date": lambda dtype: dtype in (pl.Datetime, pl.Date),
    "a single value": lambda dtype: not dtype.is_nested(),
    "a number": lambda dtype: dtype.is_numeric(),
}


@dataclass(frozen=True)
class Stream:
    name: str
    pipeline: Pipeline
    schema: RecordSchema
    contract: Contract
    #: The major version before this one, as a stream of its own, while the pipeline names one.
    previous: "Stream | None" = None
    #: With several record types, a stream for each. `schema` and `contract` are then their merged views.
    members: tuple["Stream", ...] = ()
    #: Whether it is one of another stream's `members`.
    is_member: bool = False
    is_previous: bool = False

    def __post_init__(self) -> None:
        """Raises InvalidFiles if a transitions rule names a state that no record can have."""
        if findings := list(_unknown_states(self)):
            raise InvalidFiles(findings)

    @property
    def types(self) -> tuple["Stream", ...]:
        """A stream for each record type, with its own schema, contract and mask, in the contract's order."""
        return self.members or (self,)

    @property
    def type_name(self) -> str:
        """Of one of `types`: the name of its schema object. Headers, rules and transitions go by it."""
        return self.contract.type_name

    def rule_name(self, rule: str) -> str:
        """As violations have it: `paid/required` for one of several types."""
        return typed_rule(self.type_name, rule) if self.is_member else rule

    def typed(self, decoded: DecodedBatch, found: dict[int, list[Violation]]) -> dict[int, list[Violation]]:
        """The violations of a batch, each under its `rule_name` for the type of its record."""
        for position, each in found.items() if self.members else ():
            if (index := decoded.type_at(position)) is not None:
                found[position] = [one._replace(rule=self.types[index].rule_name(one.rule)) for one in each]
        return found

    @property
    def has_primary_key(self) -> bool:
        """Whether any of its types has one."""
        return any(one.contract.primary_key for one in self.types)

    @cached_property
    def major(self) -> int:
        number = re.search(r"[0-9]{1,9}", self.contract.version)
        return int(number[0]) if number else 0

    @property
    def versions(self) -> tuple["Stream", ...]:
        """The current major version, and then the previous one, if any."""
        return (self, self.previous) if self.previous else (self,)

    def at(self, major: int | None) -> "Stream":
        """The version with that major number, or for None the current one. Raises ConfigError."""
        for version in self.versions:
            if major in (None, version.major):
                return version
        known = " and ".join(str(version.major) for version in self.versions)
        raise ConfigError(f"the pipeline of {self.name} has no major version {major}, only {known}")

    def as_compacted(self) -> "Stream":
        """As if its pipeline said `compacted: true`."""
        previous, members = (
            self.previous and self.previous.as_compacted(),
            map(Stream.as_compacted, self.members),
        )
        return replace(self, pipeline=self.pipeline.as_compacted(), previous=previous, members=tuple(members))

    @property
    def observes(self) -> bool:
        return self.pipeline.mode == "observe"

    @cached_property
    def rules(self) -> RuleSet:
        rules = (replace(rule, name=self.rule_name(rule.name)) for rule in self.contract.rules)
        return RuleSet(chain.from_iterable(map(for_events, rules)) if self.pipeline.cdc else rules)

    @property
    def wire_schema(self) -> RecordSchema:
        """The schema of its records' bytes. Under `cdc` that is the event's, while `schema` is the row's."""
        return self.schema.event if isinstance(self.schema, RowSchema) else self.schema

    @cached_property
    def mask(self) -> Mask | None:
        masked, contract = self.pipeline.masked, self.contract
        if masked and isinstance(self.schema, RowSchema):
            return TableMask(self.schema, contract.personal, masked.hash, contract.primary_key)
        return Mask(self.schema, contract.personal, masked.hash) if masked else None

    @property
    def keeps_state(self) -> bool:
        return any(one.has_primary_key or one.contract.transitions for one in self.versions)

    @cached_property
    def home(self) -> tuple[str, ...]:
        """The home key's fields as the files give them; empty for the Kafka key.

        An applied stream may have another home key: see its manifest's `keys`.
        """
        pipeline, contract = self.pipeline, self.contract
        if pipeline.cdc:
            return contract.primary_key
        if pipeline.home is not None:
            return contract.primary_key if pipeline.home == "primaryKey" else pipeline.home_paths
        if self.members:
            return next(filter(None, (one.home for one in self.members)), ())
        differs_in_repeats = any(overlaps(path, pipeline.dedupe.ignore) for path in contract.partitioned)
        return () if differs_in_repeats or _is_storage_partitioning(self) else contract.partitioned

    @property
    def has_personal_position(self) -> bool:
        """Whether the geohash is personal. In a version without its fields, any personal field counts."""
        place = self.pipeline.geohash
        return bool({place.lat, place.lon} & self.contract.personal if place else self.contract.personal)

    @property
    def lifetime_ms(self) -> int:
        """How long after a record's arrival its state can still decide a verdict."""
        lifetimes = [rule.lifetime_ms for one in self.versions for rule in one.contract.transitions]
        if self.has_primary_key or not lifetimes:
            lifetimes.append(milliseconds(self.pipeline.dedupe.window))
        return max(lifetimes)

    @property
    def moves_within_primary_key(self) -> bool:
        """Whether records with one primary key can be accepted in several states of a transitions rule."""
        dedupe, contract = self.pipeline.dedupe, self.contract
        if contract.transitions and all(rule.is_over_types for rule in contract.transitions):
            return True
        changes = bool(dedupe.version or self.pipeline.cdc) or dedupe.updates == "accept"
        return changes and not any(rule.path in contract.primary_key for rule in contract.transitions)

    @cached_property
    def event_ms(self) -> pl.Expr:
        """The event time in milliseconds. A local time is read in its field's zone.

        Around a change of the clocks, a repeated or skipped hour gets the offset from before the change.
        """
        path = self.pipeline.event_time
        if path is None:
            return pl.lit(None, pl.Int64)
        zone = self.contract.timezones.get(path)
        if zone is None or getattr(self.dtype(path), "time_zone", None):
            return column_at(path).dt.epoch("ms")
        wall = column_at(path).cast(pl.Datetime("ms"))
        return pl.coalesce(
            (wall - timedelta(hours=back))
            .dt.replace_time_zone(zone, ambiguous="earliest", non_existent="null")
            .dt.epoch("ms")
            + back * 3_600_000
            for back in (0, 24)
        )

    @cached_property
    def paths(self) -> frozenset[str]:
        """Those of all its types, even where they differ too much for the merged `schema`."""
        return frozenset().union(*(one.schema.paths for one in self.types))

    @property
    def read_paths(self) -> tuple[str, ...]:
        """The paths whose columns the gate uses. Masking and conversion use the whole record."""
        pipeline, contract, place = self.pipeline, self.contract, self.pipeline.geohash
        if pipeline.masked or self.previous or self.is_previous:
            return ("",)
        named = [pipeline.event_time, pipeline.dedupe.version, *((place.lat, place.lon) if place else ())]
        named += [limit.path for limit in pipeline.rate_limits] + [rule.path for rule in contract.transitions]
        return (*self.rules.columns, *contract.primary_key, *self.home, *filter(None, named))

    def dtype(self, path: str) -> pl.DataType:
        """The column type of a field that lies outside any array or map."""
        return self.schema.empty_frame.select(column_at(path)).dtypes[0]

    @property
    def is_unframed(self) -> bool:
        """Whether its valid records have no framing: they leave as they came."""
        given = self.pipeline.input
        return given == "unframed" or (given == "json" and self.schema.format.is_json)

    def prefix(self, schema_id: int) -> bytes:
        """What stands before a record that is written for this stream."""
        return b"" if self.is_unframed else self.schema.prefix(schema_id)

    def decoder(self, schema_id: SchemaIds, lookup: SchemaLookup, *, raw: bool = True) -> Decoder:
        """A decoder for the raw topic, or else for the validated one, which holds no JSON to convert."""
        types = [
            ReaderType(
                one.type_name,
                one.schema,
                schema_id if isinstance(schema_id, int) else schema_id.get(one.type_name, 0),
                JsonOptions(
                    one.contract.timezones,
                    one.contract.personal,
                    not one.contract.drops_unknown,
                    (*one.read_paths, *self.home) if raw else (),
                ),
            )
            for one in self.types
        ]
        always_json = (
            self.schema.format.is_json if self.is_unframed else raw and self.pipeline.input == "json"
        )
        if (cdc := self.pipeline.cdc) and isinstance(self.schema, RowSchema):
            table = SourceTable(
                self.schema, self.contract.primary_key, cdc.placeholder, cdc.decimals or "", bool(cdc.keys)
            )
            return ChangeDecoder(table, types[0], lookup, always_json=always_json, unframed=self.is_unframed)
        return Decoder(
            self.schema,
            max(one.schema_id for one in types),
            lookup,
            always_json=always_json,
            unframed=self.is_unframed,
            rewrites=raw,
            types=types,
            passes_others=self.pipeline.other_types == "pass",
        )

    def faults(self) -> PipelineFaults:
        """What the pipeline asks for that the schema or the contract cannot give."""
        yield from _field_faults(self, ["eventTime"], self.pipeline.event_time, "a timestamp or date")
        if place := self.pipeline.geohash:
            yield from _field_faults(self, ["geohash", "lat"], place.lat, "a number")
            yield from _field_faults(self, ["geohash", "lon"], place.lon, "a number")
        if not self.pipeline.has_schema and self.pipeline.input != "json":
            yield ["input"], "with no `schema`, the input is JSON; remove `input`, or name a schema"
        if self.pipeline.cdc and self.pipeline.input == "json" and not self.is_unframed:
            yield ["input"], "change events pass byte for byte, so JSON is not converted; remove `schema`"
        for check in (_dedupe_faults, _home_faults, _mask_faults, _rate_limit_faults):
            yield from check(self)


def is_plain(path: str) -> bool:
    """Whether a path lies outside any array or map."""
    return "[" not in path and "{" not in path


def counterpart_fault(other: Counterpart, streams: Mapping[str, Stream]) -> str | None:
    """What is wrong with the other stream of a reconciliation, given all streams of the workspace."""
    if other.stream not in streams:
        return f"there is no stream {other.stream}{suggestion(other.stream, streams)}"
    if other.sums:
        stream, path = streams[other.stream], other.sums[1]
        if not (path in stream.schema.paths and is_plain(path) and stream.dtype(path).is_numeric()):
            return f"{other.stream} has no number {path} outside any array or map; name one as theirField"
    return None


def _is_storage_partitioning(stream: Stream) -> bool:
    """Whether `partitioned` groups records by time, or into a few classes, as a table's partitions do.

    As a home key, that would put most records on one partition.
    """
    contract = stream.contract
    fields = [one for one in contract.layout.properties if one.field.path in contract.partitioned]
    if not fields or (contract.primary_key and set(contract.primary_key) <= set(contract.partitioned)):
        return False
    enums = {node.path for node in stream.schema.root.walk() if node.kind == "enum"}
    few = (one.field.path in enums or one.logical_type == "boolean" or one.node["enum"] for one in fields)
    return any(map(_is_time, fields)) or all(few)


def _is_time(prop: Property) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", prop.field.path).lower()
    return (
        prop.field.dtype.is_temporal()
        or prop.logical_type in ("date", "timestamp", "time")
        or prop.options["format"].text in ("date", "date-time")
        or bool(_PERIOD.search(name))
    )


def _unknown_states(stream: Stream) -> Iterator[Finding]:
    for rule in stream.contract.transitions:
        if stream.is_member if rule.is_over_types else stream.members:
            continue  # The whole stream knows the types, and each type its own enums.
        symbols = node.present.symbols if (node := stream.schema.root.at(rule.path)) else ()
        what = f"in the {stream.schema.format.name} enum of {rule.path}"
        if rule.is_over_types:
            symbols, what = tuple(one.type_name for one in stream.types), "the name of a type's schema object"
        for state, place in rule.states.items():
            if symbols and state not in symbols:
                hint = suggestion(state, symbols) or "; add it there, or remove it here"
                yield replace(place, message=f"{state} is not {what}{hint}")


def _dedupe_faults(stream: Stream) -> PipelineFaults:
    pipeline = stream.pipeline
    yield from _field_faults(stream, ["dedupe", "version"], pipeline.dedupe.version, "a single value")
    for index, path in enumerate(pipeline.dedupe.ignore):
        if all(path not in one.paths for one in stream.versions):
            yield ["dedupe", "ignore", index], _no_such_field(stream, path)
    for key in pipeline.dedupe.model_fields_set & {"version", "updates"} if pipeline.cdc else ():
        if pipeline.dedupe.version or pipeline.dedupe.updates != "accept":
            yield ["dedupe", key], "with `cdc`, the log's position tells a row's versions apart; remove this"
    if "dedupe" in pipeline.model_fields_set and not stream.has_primary_key:
        fix = f"mark a field `primaryKey: true` in {pipeline.contract}"
        yield ["dedupe"], f"dedupe needs a primary key: {fix}"


def _home_faults(stream: Stream) -> PipelineFaults:
    pipeline, contract, primary = stream.pipeline, stream.contract, set(stream.contract.primary_key)
    key: Location = ["home" if pipeline.home else "contract"]
    if pipeline.cdc and pipeline.home not in (None, "primaryKey") and pipeline.home_paths != stream.home:
        yield key, "with `cdc`, a row's home is its primary key; remove `home`"
    for path in pipeline.home_paths:
        yield from _field_faults(stream, key, path, "a single value")
        if any(within(path, ignored) for ignored in pipeline.dedupe.ignore):
            yield key, f"{path} is in dedupe.ignore, so a repeat could have another home; choose one"
    if pipeline.home == "primaryKey" and not primary:
        if stream.has_primary_key:
            yield key, "the types have different primary keys; set `home` to a field that they share"
        else:
            yield key, f"there is no primary key: mark a field `primaryKey: true` in {pipeline.contract}"
    for own in stream.members:
        if lacking := [path for path in stream.home if path in stream.paths - own.paths]:
            fix = "set `home` to a field that all types have, or to `key`"
            yield key, f"{own.type_name} has no field {lacking[0]}, and all types need one home; {fix}"
        elif own.home not in ((), stream.home) and not pipeline.home:
            yield key, "the types mark different fields as `partitioned`; set `home` to the one that counts"
    if pipeline.tombstones == "pass" and stream.home not in ((), contract.primary_key):
        what = "home" if pipeline.home else f"the partitioned field of {pipeline.contract}"
        reason = "a tombstone has only its Kafka key to find its home by, so with `tombstones: pass`"
        yield ["tombstones"], f"{reason} {what} must be the primary key; or set `home: key`"
    is_default = pipeline.home and "home" not in pipeline.model_fields_set
    if is_default and contract.transitions and contract.partitioned not in ((), contract.primary_key):
        fix = "set `home: key` if that is the same, or else name it as `home`, with `tombstones: quarantine`"
        yield key, f"a table's transitions go by the Kafka key, and not by the partitioned field; {fix}"
    home_is_primary = primary and (primary <= set(stream.home) or pipeline.tombstones == "pass")
    over_fields = any(not rule.is_over_types for rule in contract.transitions)
    if fixed := next((rule.path for rule in contract.transitions if rule.path in stream.home), None):
        yield key, f"{fixed} is part of the home key, so it never moves; set `home` to another field"
    elif over_fields and home_is_primary and not stream.moves_within_primary_key:
        fix = "set `home` to the field that they share, or set dedupe.updates: accept"
        yield key, f"the home key is the primary key, so transitions would never see a second record; {fix}"


def _mask_faults(stream: Stream) -> PipelineFaults:
    pipeline, personal = stream.pipeline, stream.contract.personal
    if not (stream.mask and pipeline.masked):
        return
    if not personal:
        yield ["masked"], f"there is nothing to mask: tag a field `pii` in {pipeline.contract}"
    for index, path in enumerate(pipeline.masked.hash):
        key: Location = ["masked", "hash", index]
        if path not in stream.paths and not (stream.previous and path in stream.previous.contract.personal):
            yield key, _no_such_field(stream, path)
        for own in (one for one in stream.types if path in one.paths):
            if path not in own.contract.personal:
                where = f" in {own.type_name}" if own.is_member else ""
                yield key, f"{path} is not personal{where}; tag it `pii` in {pipeline.contract}"
            elif own.mask and path not in own.mask.hashable:
                but = "none in a union of several types, a recursive type or a map with personal keys"
                yield key, f"only a single value can be hashed, like customer.email or emails[], and {but}"


def _rate_limit_faults(stream: Stream) -> PipelineFaults:
    limits = stream.pipeline.rate_limits
    for index, limit in enumerate(limits):
        per, entry = limit.per, ("rateLimits", index)
        yield from _field_faults(stream, [*entry, "per"], limit.path, "a single value")
        if per in LIMIT_SCOPES and per in stream.schema.paths:
            fix = f"write .{per} for the field, or headrace.{per} for the {per}"
            yield [*entry, "per"], f"{per} is also a field; {fix}"
        if limit.throttles and limit.scope != "stream":
            fix = "use per: stream, or remove it"
            yield [*entry, "action"], f"throttle would hold up every record for one {per}; {fix}"
        if any(other.counter == limit.counter for other in limits[:index]):
            yield [*entry, "window"], "a limit above counts the same records over the same window; keep one"
        if limit.on_outage != limits[0].on_outage:
            fix = "give all limits the same onOutage"
            yield [*entry, "onOutage"], f"one limit that waits holds up the whole stream; {fix}"


def _field_faults(stream: Stream, key: Location, path: str | None, wanted: str) -> PipelineFaults:
    if path is None:
        return
    if path not in stream.paths:
        yield key, _no_such_field(stream, path)
    elif path not in stream.schema.paths:
        names = ", ".join(one.type_name for one in stream.types if path in one.paths)
        yield key, f"{path} must be of one kind in all the types that have it: {names}"
    elif not is_plain(path) or not _FIELD_TYPES[wanted](stream.dtype(path)):
        yield key, f"{path} must be {wanted}, outside any array or map"


def _no_such_field(stream: Stream, path: str) -> str:
    lead = "no type has the" if stream.members else f"{stream.pipeline.schema_file} has no"
    return f"{lead} field {path}{suggestion(path, stream.paths)}"
