"""A proximity join: its pipeline file, and the two streams that it reads."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Annotated

from pydantic import AfterValidator, Field, StrictInt

from headrace.config.documents import Location, Section
from headrace.config.units import Distance, Duration
from headrace.contracts.stream import Stream
from headrace.schemas.format import RecordSchema

SIDES = ("left", "right")


def _not_too_far(metres: float) -> float:
    if metres > 2_000_000:
        raise ValueError("a radius is at most 2000km")
    return metres


class Proximity(Section):
    left: str
    right: str
    radius: Annotated[Distance, AfterValidator(_not_too_far)]
    within: Duration
    grace: Duration = timedelta(minutes=10)


class JoinPipeline(Section):
    join: Proximity
    partitions: StrictInt = Field(4, ge=1, le=256)


@dataclass(frozen=True)
class Join:
    name: str
    pipeline: JoinPipeline
    #: Left, then right. They may be the same stream.
    sides: tuple[Stream, Stream]

    @cached_property
    def schema(self) -> RecordSchema:
        left, right = (side.schema for side in self.sides)
        return left.format.pair_schema(self.name, left, right)

    def faults(self) -> Iterator[tuple[Location, str]]:
        for side, stream in zip(SIDES, self.sides, strict=True):
            for key, value in ("geohash", stream.pipeline.geohash), ("eventTime", stream.pipeline.event_time):
                if value is None:
                    fix = f"set `{key}` for {stream.name}"
                    yield ["join", side], f"a join needs to know when and where: {fix}"
