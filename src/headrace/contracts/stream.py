"""Which fields make a stream's home key, as its pipeline and contract say.

A stream: its pipeline, schema and contract, checked against one another.

The other stream of a reconciliation, which only the whole workspace can vouch for.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from uuid import UUID

import polars as pl

from headrace.config.documents import Location, suggestion
from headrace.config.units import milliseconds
from headrace.contracts.contract import Contract
from headrace.contracts.odcs.properties import Property
from headrace.contracts.pipeline import Pipeline, limit_faults
from headrace.contracts.rules.objectives import Counterpart
from headrace.contracts.rules.rule import Transitions
from headrace.contracts.rules.rule_set import RuleSet
from headrace.core.errors import ConfigError, Finding, InvalidFiles
from headrace.schemas.decoder import Decoder
from headrace.schemas.format import RecordSchema
from headrace.schemas.masks import Mask
from headrace.schemas.model.keys import column_at
from headrace.schemas.model.types import Type, overlaps, within

#: The usual names of time partitions that are stored as text or integers.
_PERIOD = re.compile(
    r"((^|[._])(dt|ds|year|quarter|month|week|day|hour|yyyymm(dd)?)|(?<!up|li)(?<!candi)(?<!man)date)(_?key)?$"
)


def home_fields(pipeline: Pipeline, contract: Contract, schema: RecordSchema) -> tuple[str, ...]:
    """Empty where the Kafka key is the home key."""
    if pipeline.home is None:
        differs_in_repeats = any(overlaps(path, pipeline.dedupe.ignore) for path in contract.partitioned)
        return () if differs_in_repeats or is_storage_partitioning(contract, schema) else contract.partitioned
    if pipeline.home in ("key", "primaryKey"):
        return contract.primary_key if pipeline.home == "primaryKey" else ()
    return named_fields(pipeline)


def named_fields(pipeline: Pipeline) -> tuple[str, ...]:
    """The fields that `home` names itself."""
    if pipeline.home in (None, "key", "primaryKey"):
        return ()
    return (pipeline.home,) if isinstance(pipeline.home, str) else pipeline.home or ()


def is_storage_partitioning(contract: Contract, schema: RecordSchema) -> bool:
    """Whether `partitioned` groups records by time, or into a few classes, as a table's partitions do.

    Such a home key would put most records on one partition.
    """
    fields = [one for one in contract.layout.properties if one.field.path in contract.partitioned]
    if not fields or (contract.primary_key and set(contract.primary_key) <= set(contract.partitioned)):
        return False
    enums = {node.path for node in schema.root.walk() if node.kind == "enum"}
    few = (one.field.path in enums or one.logical_type == "boolean" or one.part["enum"] for one in fields)
    return any(map(_is_time, fields)) or all(few)


def _is_time(prop: Property) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", prop.field.path).lower()
    return (
        prop.field.dtype.is_temporal()
        or prop.logical_type in ("date", "timestamp", "time")
        or prop.options["format"].text in ("date", "date-time")
        or bool(_PERIOD.search(name))
    )


@dataclass(frozen=True)
class Stream:
    name: str
    pipeline: Pipeline
    schema: RecordSchema
    contract: Contract
    #: The major version before this one, as a stream of its own, while the pipeline names one.
    previous: "Stream | None" = None

    def __post_init__(self) -> None:
        """Raises InvalidFiles for states of the contract that an enum of the schema lacks."""
        if findings := [one for rule in self.contract.transitions for one in self._unknown_states(rule)]:
            raise InvalidFiles(findings)

    @cached_property
    def major(self) -> int:
        number = re.search(r"[0-9]{1,9}", self.contract.version)
        return int(number[0]) if number else 0

    @property
    def versions(self) -> tuple["Stream", ...]:
        """This one, and then any previous."""
        return (self, self.previous) if self.previous else (self,)

    def at(self, major: int | None) -> "Stream":
        """The version with that major number; None stands for the current one."""
        for version in self.versions:
            if major in (None, version.major):
                return version
        known = " and ".join(str(version.major) for version in self.versions)
        raise ConfigError(f"the pipeline of {self.name} has no major version {major}, only {known}")

    @property
    def observes(self) -> bool:
        return self.pipeline.mode == "observe"

    @cached_property
    def rules(self) -> RuleSet:
        return RuleSet(self.contract, self.schema.columns)

    @cached_property
    def mask(self) -> Mask | None:
        masked = self.pipeline.masked
        return Mask(self.schema, self.contract.personal, masked.hash) if masked else None

    @property
    def keeps_state(self) -> bool:
        return any(one.contract.primary_key or one.contract.transitions for one in self.versions)

    @cached_property
    def home(self) -> tuple[str, ...]:
        """The home key's fields by the files alone. For an applied stream, ask its manifest's `keys`."""
        return home_fields(self.pipeline, self.contract, self.schema)

    @property
    def has_personal_position(self) -> bool:
        """A previous version that lacks the position's fields cannot tell, and takes the safe side."""
        place = self.pipeline.geohash
        return bool({place.lat, place.lon} & self.contract.personal if place else self.contract.personal)

    @property
    def lifetime_ms(self) -> int:
        """How long after an arrival its state can still decide a verdict."""
        lifetimes = [rule.lifetime_ms for one in self.versions for rule in one.contract.transitions]
        if self.contract.primary_key or not lifetimes:
            lifetimes.append(milliseconds(self.pipeline.dedupe.window))
        return max(lifetimes)

    @property
    def moves_within_primary_key(self) -> bool:
        """Whether one primary key can be accepted in several states, and so can be a home key of use."""
        dedupe, contract = self.pipeline.dedupe, self.contract
        changes = bool(dedupe.version) or dedupe.updates == "accept"
        return changes and not any(rule.path in contract.primary_key for rule in contract.transitions)

    @cached_property
    def event_ms(self) -> pl.Expr:
        """The event time in milliseconds; a local one is in its field's zone.

        An hour that the clock repeats is taken the first time, and one that it skips as if it had not.
        """
        path = self.pipeline.event_time
        if path is None:
            return pl.lit(None, pl.Int64)
        zone = self.contract.timezones.get(path)
        if zone is None or getattr(self._dtype(path), "time_zone", None):
            return column_at(path).dt.epoch("ms")
        wall = column_at(path).cast(pl.Datetime("ms"))
        return pl.coalesce(
            (wall - timedelta(hours=back))
            .dt.replace_time_zone(zone, ambiguous="earliest", non_existent="null")
            .dt.epoch("ms")
            + back * 3_600_000
            for back in (0, 24)
        )

    def decoder(
        self, schema_id: int, lookup: Callable[[int | UUID], RecordSchema], *, raw: bool = True
    ) -> Decoder:
        """For the stream's raw records, or else for its validated ones, which are always Avro."""
        return Decoder(
            self.schema,
            schema_id,
            lookup,
            always_json=raw and self.pipeline.input == "json",
            rewrites=raw,
            drops_unknown=self.contract.drops_unknown,
            timezones=self.contract.timezones,
            personal=self.contract.personal,
        )

    def faults(self) -> Iterator[tuple[Location, str]]:
        """What the pipeline asks for that the schema or the contract cannot give."""
        pipeline, dedupe = self.pipeline, self.pipeline.dedupe
        yield from self._need(["eventTime"], pipeline.event_time, "a timestamp or date", _is_moment)
        yield from self._need(["dedupe", "version"], dedupe.version, "a single value", _is_scalar)
        if pipeline.geohash:
            yield from self._need(["geohash", "lat"], pipeline.geohash.lat, "a number", _is_number)
            yield from self._need(["geohash", "lon"], pipeline.geohash.lon, "a number", _is_number)
        for index, path in enumerate(dedupe.ignore):
            if all(path not in one.schema.paths for one in self.versions):
                yield ["dedupe", "ignore", index], self._unknown(path)
        if "dedupe" in pipeline.model_fields_set and not self.contract.primary_key:
            yield (
                ["dedupe"],
                f"dedupe needs a primary key: mark a field `primaryKey: true` in {pipeline.contract}",
            )
        yield from self._home_faults()
        yield from self._mask_faults()
        yield from limit_faults(pipeline.rate_limits, self.schema.paths)
        for index, limit in enumerate(pipeline.rate_limits):
            yield from self._need(["rateLimits", index, "per"], limit.path, "a single value", _is_scalar)

    def _home_faults(self) -> Iterator[tuple[Location, str]]:
        pipeline, contract = self.pipeline, self.contract
        place: Location = ["home" if pipeline.home else "contract"]
        for path in named_fields(pipeline):
            yield from self._need(place, path, "a single value", _is_scalar)
            if any(within(path, ignored) for ignored in pipeline.dedupe.ignore):
                yield place, f"{path} is in dedupe.ignore, so a repeat could have another home; choose one"
        if pipeline.home == "primaryKey" and not contract.primary_key:
            yield place, f"there is no primary key: mark a field `primaryKey: true` in {pipeline.contract}"
        if pipeline.tombstones == "pass" and self.home not in ((), contract.primary_key):
            what = "home" if pipeline.home else f"the partitioned field of {pipeline.contract}"
            yield (
                ["tombstones"],
                (
                    "a tombstone has only its Kafka key to find its home by, so with `tombstones: pass` "
                    f"{what} must be the primary key; or set `home: key`"
                ),
            )
        if fixed := next((rule.path for rule in contract.transitions if rule.path in self.home), None):
            yield place, f"{fixed} is part of the home key, so it never moves; set `home` to another field"
        elif contract.transitions and self._home_is_primary_key() and not self.moves_within_primary_key:
            yield (
                place,
                (
                    "the home key is the primary key, so transitions would never see a second record; "
                    "set `home` to the field that they share, or set dedupe.updates: accept"
                ),
            )

    def _mask_faults(self) -> Iterator[tuple[Location, str]]:
        if not (self.mask and self.pipeline.masked):
            return
        if not self.contract.personal:
            yield ["masked"], f"there is nothing to mask: tag a field `pii` in {self.pipeline.contract}"
        for index, path in enumerate(self.pipeline.masked.hash):
            place: Location = ["masked", "hash", index]
            if path not in self.schema.paths:
                if not (self.previous and path in self.previous.contract.personal):
                    yield place, self._unknown(path)
            elif path not in self.contract.personal:
                yield place, f"{path} is not personal; tag it `pii` in {self.pipeline.contract}"
            elif path not in self.mask.reached:
                yield (
                    place,
                    (
                        "only a single value can be hashed, like customer.email or emails[], and none in a "
                        "union of several types, a recursive type or a map with personal keys"
                    ),
                )

    def _home_is_primary_key(self) -> bool:
        primary = set(self.contract.primary_key)
        return bool(primary) and (primary <= set(self.home) or self.pipeline.tombstones == "pass")

    def _unknown_states(self, rule: Transitions) -> Iterator[Finding]:
        symbols = next((one.symbols for one in _enums(self.schema.root) if one.path == rule.path), None)
        for state, place in rule.states.items():
            if symbols and state not in symbols:
                hint = suggestion(state, symbols) or "; add it there, or remove it here"
                yield replace(place, message=f"{state} is not in the Avro enum of {rule.path}{hint}")

    def _need(
        self, location: Location, path: str | None, kind: str, fits: Callable[[pl.DataType], bool]
    ) -> Iterator[tuple[Location, str]]:
        if path is None:
            return
        if path not in self.schema.paths:
            yield location, self._unknown(path)
        elif "[]" in path or "{}" in path or not fits(self._dtype(path)):
            yield location, f"{path} must be {kind}, outside any array or map"

    def _dtype(self, path: str) -> pl.DataType:
        return pl.DataFrame(schema=self.schema.columns).select(column_at(path)).dtypes[0]

    def _unknown(self, path: str) -> str:
        return f"{self.pipeline.schema_file} has no field {path}{suggestion(path, self.schema.paths)}"


def _enums(node: Type) -> Iterator[Type]:
    node = node.inner if node.kind == "optional" else node
    if node.kind == "enum":
        yield node
    for child in node.fields if node.kind == "record" else ():
        yield from _enums(child.type)


def _is_moment(dtype: pl.DataType) -> bool:
    return dtype in (pl.Datetime, pl.Date)


def _is_scalar(dtype: pl.DataType) -> bool:
    return not dtype.is_nested()


def _is_number(dtype: pl.DataType) -> bool:
    return dtype.is_numeric()


def counterpart_fault(other: Counterpart, streams: Mapping[str, Stream]) -> str | None:
    if other.stream not in streams:
        return f"there is no stream {other.stream}{suggestion(other.stream, streams)}"
    if other.sums:
        schema, path = streams[other.stream].schema, other.sums[1]
        plain = path in schema.paths and not set(path) & set("[{")
        if (
            not plain
            or not pl.DataFrame(schema=schema.columns).select(column_at(path)).dtypes[0].is_numeric()
        ):
            return f"{other.stream} has no number {path} outside any array or map; name one as theirField"
    return None
