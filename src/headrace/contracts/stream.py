"""A stream: its pipeline, schema and contract, checked against one another."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from uuid import UUID

import polars as pl

from headrace.contracts.contract import Contract
from headrace.contracts.pipeline import Pipeline
from headrace.contracts.rules import Rules
from headrace.documents import Location, suggestion
from headrace.schemas.avro import AvroSchema
from headrace.schemas.canonical import field
from headrace.schemas.decoder import Decoder


@dataclass(frozen=True)
class Stream:
    name: str
    pipeline: Pipeline
    schema: AvroSchema
    contract: Contract

    @cached_property
    def rules(self) -> Rules:
        return Rules(self.contract, self.schema.columns)

    @property
    def keeps_state(self) -> bool:
        return bool(self.contract.primary_key)

    def decoder(
        self, schema_id: int, lookup: Callable[[int | UUID], AvroSchema], *, raw: bool = True
    ) -> Decoder:
        """For the stream's raw records, or else for its validated ones, which are always Avro."""
        return Decoder(
            self.schema,
            schema_id,
            lookup,
            always_json=raw and self.pipeline.input == "json",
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
            if path not in self.schema.paths:
                yield ["dedupe", "ignore", index], self._unknown(path)
        if "dedupe" in pipeline.model_fields_set and not self.contract.primary_key:
            yield (
                ["dedupe"],
                f"dedupe needs a primary key: mark a field `primaryKey: true` in {pipeline.contract}",
            )
        if pipeline.tombstones == "pass" and self.contract.partitioned not in ((), self.contract.primary_key):
            yield (
                ["tombstones"],
                (
                    "a tombstone has only its Kafka key to find its home by, so with `tombstones: pass` "
                    f"the partitioned field of {pipeline.contract} must be the primary key"
                ),
            )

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
        return pl.DataFrame(schema=self.schema.columns).select(field(path)).dtypes[0]

    def _unknown(self, path: str) -> str:
        return f"{self.pipeline.schema_file} has no field {path}{suggestion(path, self.schema.paths)}"


def _is_moment(dtype: pl.DataType) -> bool:
    return dtype in (pl.Datetime, pl.Date)


def _is_scalar(dtype: pl.DataType) -> bool:
    return not dtype.is_nested()


def _is_number(dtype: pl.DataType) -> bool:
    return dtype.is_numeric()
