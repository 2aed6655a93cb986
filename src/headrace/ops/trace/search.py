"""Finding a key's records in the raw topic."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from confluent_kafka import TIMESTAMP_LOG_APPEND_TIME, Message

from headrace.client.display import Display
from headrace.client.headers import Headers, read_headers
from headrace.client.homes import home_partitions
from headrace.client.inferred import home_of
from headrace.errors import Refused
from headrace.ops.quarantine import Quarantine
from headrace.ops.quarantine.held import message_portions
from headrace.scans import Partition, offset_of, partition_of
from headrace.schemas.decoder import Decoded, Decoder


@dataclass(frozen=True, eq=False)
class Sent:
    """A raw record."""

    partition: int
    offset: int
    timestamp: int
    #: Whether the broker set the timestamp, which is then its time of arrival.
    stamped: bool
    key: bytes | None
    #: Of its values, so that it is the same as JSON and as Avro. None if it has none that decode.
    fingerprint: int | None
    is_tombstone: bool
    #: The partition on which it leaves, if it is accepted.
    home: int
    shown: Any
    major: int


def searches_kafka_keys(quarantine: Quarantine, display: Display) -> bool:
    """A search tells whether a value is there, so without a reveal it may not touch what may be personal."""
    stream, home = display.stream, set(quarantine.manifest.keys.partitioned)
    if display.personal and (not home or home & display.personal):
        raise Refused(
            f"a key of {stream.name} may be personal, so a search for one is a reveal; "
            "pass --reveal and --reason"
        )
    return not display.personal


def sent_under(
    key: bytes, quarantine: Quarantine, display: Display, spans: Mapping[Partition, range], since: int
) -> Iterator[Sent]:
    stream, slots = quarantine.stream, quarantine.manifest.partitions
    by_key, applied = (
        searches_kafka_keys(quarantine, display),
        home_of(quarantine.catalog, quarantine.manifest),
    )
    messages = (one for one in quarantine.cluster.read(spans) if not since or one.timestamp()[1] >= since)
    for portion in message_portions(messages):
        values, headers = list(map(Message.value, portion)), read_headers(portion)[0]
        decoded, keys = quarantine.decode_raw(values, headers), list(map(Message.key, portion))
        left = _left_to_other(quarantine, values, headers)
        homes = applied.keys(decoded, keys)
        rows = {at: row for row, at in enumerate(decoded.rows.tolist())}
        found = [
            at
            for at, home in enumerate(homes)
            if at not in left and (key in (home, keys[at]) if by_key else home == key and at in rows)
        ]
        prints = fingerprints(decoded) if found else {}
        for at in found:
            message, number = portion[at], partition_of(portion[at]).number
            (home,) = home_partitions([homes[at] if stream.keeps_state else None], slots)
            yield Sent(
                partition=number,
                offset=offset_of(message),
                timestamp=message.timestamp()[1],
                stamped=message.timestamp()[0] == TIMESTAMP_LOG_APPEND_TIME,
                key=keys[at],
                major=stream.major,
                fingerprint=prints.get(at),
                is_tombstone=message.value() is None,
                home=number % slots if home < 0 else home,
                shown=display.rows(decoded.frame[rows[at]])[0]
                if at in rows
                else display.payload(message.value()),
            )


def _left_to_other(
    quarantine: Quarantine, values: list[bytes | None], headers: list[Headers | None]
) -> set[int]:
    """A record is traced in its own major version, and one that has none in the current."""
    if not quarantine.whole.previous:
        return set()
    others = quarantine.versions[1].of_other_version(values, headers)
    return set(range(len(values))) - others if quarantine.stream is quarantine.whole else others


def decode(decoder: Decoder, messages: Sequence[Message]) -> Decoded:
    return decoder.decode([message.value() or b"" for message in messages], read_headers(messages)[0])


def fingerprints(decoded: Decoded) -> dict[int, int]:
    """By position, of the records that fit the schema."""
    rows = zip(decoded.rows.tolist(), decoded.fingerprints().tolist(), strict=True)
    return {at: fingerprint for at, fingerprint in rows if at not in decoded.violations}
