"""What the producer, the consumer and Faust agents share: opening a stream, and reading its records."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from confluent_kafka import Message

from headrace.catalog.catalog import Catalog
from headrace.catalog.manifest import digest_of
from headrace.config.documents import suggestion
from headrace.config.settings import load_environment
from headrace.contracts.stream import Stream
from headrace.contracts.validation import check_rules
from headrace.contracts.workspace import Workspace
from headrace.core.errors import ConfigError, Refused
from headrace.kafka import headers as h
from headrace.kafka.cluster import Cluster
from headrace.kafka.records import offset_of, partition_of
from headrace.schemas.decoder import DecodedBatch
from headrace.schemas.model.json_data import parse_object
from headrace.schemas.model.types import FieldError
from headrace.schemas.model.violations import Violation
from headrace.schemas.records import Transcoder
from headrace.schemas.registry import Registry

#: Ids are signed, so no registry gives this one. It can give 0.
_NO_ID = 2**32 - 1


def open_stream(
    name: str, workspace: str | Path, env: str | None, version: int | None
) -> tuple[Stream, Catalog]:
    """The default environment is the one that a command would take."""
    root = Path(workspace).resolve()
    stream = Workspace(root).stream(name).at(version)
    return stream, Catalog(Cluster(load_environment(root, env or os.environ.get("HEADRACE_ENV") or "local")))


@dataclass(frozen=True)
class Record:
    """A validated record. Its `repr` leaves out whatever may be personal, so it is safe to log."""

    topic: str
    partition: int
    offset: int
    timestamp: int
    key: bytes | None = field(repr=False)
    #: In the workspace's schema, whichever version wrote it. None for a tombstone.
    value: dict[str, Any] | None = field(repr=False)
    headers: h.Headers = field(repr=False)
    #: Those of the rechecked rules that it breaks.
    violations: tuple[Violation, ...] = ()

    @property
    def contract(self) -> str | None:
        return h.text_of(self.headers, h.CONTRACT)

    @property
    def geohash(self) -> str | None:
        return h.text_of(self.headers, h.GEOHASH)

    @property
    def degraded(self) -> tuple[str, ...]:
        """The warning rules that it broke."""
        return self._names(h.DEGRADED)

    @property
    def observed(self) -> tuple[str, ...]:
        """The rules that it would have been quarantined for, but for `mode: observe`."""
        return self._names(h.OBSERVED)

    @property
    def converted(self) -> str | None:
        """The contract that it was written under, if that is another major version."""
        return h.text_of(self.headers, h.CONVERTED)

    @property
    def lossy(self) -> tuple[str, ...]:
        """The fields of the original that its conversion could not give back."""
        return self._names(h.LOSSY)

    @property
    def unknown_fields(self) -> dict[str, Any]:
        """What it came with that the schema lacks, if the gate rewrote it. No rule has checked these."""
        found: dict[str, Any] = {}
        for name, text in self.headers:
            if name == h.UNKNOWN_FIELDS:
                with suppress(FieldError):  # A producer can set this header too.
                    found |= parse_object(text or b"")
        return found

    @property
    def replayed(self) -> bool:
        """Whether it came out of quarantine, and so later than its neighbours."""
        return h.text_of(self.headers, h.REPLAYED) is not None

    def _names(self, header: str) -> tuple[str, ...]:
        return tuple(filter(None, (h.text_of(self.headers, header) or "").split(",")))


class RecordDeserializer:
    """Reads validated records of any schema version, in the workspace's schema. May ask the registry."""

    def __init__(self, stream: Stream, catalog: Catalog, recheck: Collection[str] = ()) -> None:
        manifest, registry = catalog.version_manifest(stream), Registry(catalog.cluster.env.registry)
        self.topic = manifest.topics.validated
        # The workspace may be ahead of what was applied, or behind it; its schema then has no known id.
        own_id = manifest.schema_id if manifest.schema_digest == digest_of(stream.schema) else _NO_ID
        self._decoder = stream.decoder(own_id, registry.schema, raw=False)
        self._to_python = Transcoder(stream.schema, own_id, registry.schema).to_python
        self._stream = _with_rules(stream, [recheck] if isinstance(recheck, str) else recheck)

    def read(self, messages: Sequence[Message]) -> list[Record]:
        """The records up to the first that the schema cannot read. Raises Refused if that one is first."""
        values, headers = [message.value() or b"" for message in messages], h.read_headers(messages)[0]
        decoded = self._decoder.decode(values, headers)
        stop = min((at for at in decoded.violations if messages[at].value() is not None), default=len(values))
        if stop == 0:
            raise self._unreadable(f"{partition_of(messages[0])}:{offset_of(messages[0])}", decoded)
        times = np.array([message.timestamp()[1] for message in messages], dtype=np.int64)
        broken = check_rules(self._stream, decoded, times) if self._stream.contract.rules else ()
        present = [at for at in range(stop) if messages[at].value() is not None]
        python = self._to_python([values[at] for at in present], [headers[at] for at in present])
        by_position, records = dict(zip(present, python, strict=True)), []
        for at, message in enumerate(messages[:stop]):
            place = *partition_of(message), offset_of(message), message.timestamp()[1]
            violations = tuple(one for found in broken for one in found.get(at, ()))
            records.append(Record(*place, message.key(), by_position.get(at), headers[at] or [], violations))
        return records

    def value(self, value: bytes, headers: h.Headers, place: str) -> Any:
        """One record's value, for Faust, which has its own messages. Raises Refused if it cannot be read."""
        if (decoded := self._decoder.decode([value], [headers])).violations:
            raise self._unreadable(place, decoded)
        return self._to_python([value], [headers])[0]

    def _unreadable(self, place: str, decoded: DecodedBatch) -> Refused:
        file, reason = self._stream.pipeline.schema_file, decoded.violations[0][0].message
        return Refused(f"{file} cannot read {place}: {reason}; update the workspace")


def _with_rules(stream: Stream, names: Collection[str]) -> Stream:
    known = {rule.name for rule in stream.contract.rules}
    for name in set(names) - known:
        hint = suggestion(name, known) or f"; it has {', '.join(sorted(known)) or 'none'}"
        raise ConfigError(f"{stream.contract.label} has no rule {name} that judges a record by itself{hint}")
    rules = tuple(rule for rule in stream.contract.rules if rule.name in names)
    return replace(stream, contract=replace(stream.contract, rules=rules, forbids_unknown=False))
