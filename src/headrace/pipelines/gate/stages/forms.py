"""A major version as the gate serves it, and a batch's records in that version."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple
from uuid import UUID

from headrace.catalog.manifest import Manifest
from headrace.contracts.stream import Stream
from headrace.kafka.headers import Headers
from headrace.pipelines.gate.stages.mask import Masker
from headrace.schemas.decoder import DecodedBatch, Decoder
from headrace.schemas.format import RecordSchema

Lookup = Callable[[int | UUID], RecordSchema]


class ServedVersion(NamedTuple):
    stream: Stream
    #: As this version sees it.
    manifest: Manifest
    decoder: Decoder
    masker: Masker | None = None


@dataclass
class VersionRecords:
    """A converted record is among `decoded.encoded`, as JSON that has become Avro is."""

    version: ServedVersion
    decoded: DecodedBatch
    #: By position: the headers that label a conversion.
    converted: dict[int, Headers] = field(default_factory=dict)
    #: The positions that do not go to this version's topics.
    absent: frozenset[int] = frozenset()
    masked: dict[int, bytes] = field(default_factory=dict)
