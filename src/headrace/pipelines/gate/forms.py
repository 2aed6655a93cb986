"""A major version as the gate serves it, and a batch's records in that version."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple
from uuid import UUID

from headrace.client.headers import Headers
from headrace.client.manifest import Manifest
from headrace.contracts.stream import Stream
from headrace.pipelines.gate.masking import Masker
from headrace.schemas.avro import AvroSchema
from headrace.schemas.decoder import Decoded, Decoder

Lookup = Callable[[int | UUID], AvroSchema]


class Version(NamedTuple):
    stream: Stream
    #: As this version sees it.
    manifest: Manifest
    decoder: Decoder
    masker: Masker | None = None


@dataclass
class Form:
    """A converted record is among `decoded.encoded`, as JSON that has become Avro is."""

    version: Version
    decoded: Decoded
    #: By position: the headers that label a conversion.
    converted: dict[int, Headers] = field(default_factory=dict)
    #: The positions that do not go to this version's topics.
    absent: frozenset[int] = frozenset()
    masked: dict[int, bytes] = field(default_factory=dict)
