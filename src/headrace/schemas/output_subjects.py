"""Mirrors a topic's key subject, and its subjects by record, for a topic to which its records go on.

Stock consumers and sink connectors look a schema up under the subjects of the topic that they read.
"""

import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from uuid import UUID

from cachetools import LRUCache

from headrace.core.errors import Blocked, Refused
from headrace.kafka.header_table import HeaderTable
from headrace.schemas.envelope import PREFIX_BYTES, SCHEMA_HEADER, Headers, group_by_framing
from headrace.schemas.key_decoder import KEY_SCHEMA_HEADER
from headrace.schemas.model.violations import UnknownSchema
from headrace.schemas.registry import Registry

log = logging.getLogger(__name__)

#: Binary keys may seem to name a new schema each. After so many that the key subject lacks, only that
#: subject is followed, and at intervals.
_MOST_MISSES, _SPACING_SECONDS = 16, 10


class OutputSubjects:
    """Its methods may block, and raise Unreachable. A subject that refuses a schema holds up no record."""

    def __init__(self, registry: Registry, source: str, output: str) -> None:
        self._registry, self._source, self._output = registry, source, output
        self.key_subject = f"{output}-key"
        self._seen: LRUCache[int | UUID, None] = LRUCache(10_000)
        self._misses, self._asked = 0, -math.inf

    def lacking_keys(self) -> list[int]:
        ids = self._registry.ids(f"{self._source}-key")
        return sorted(ids and ids - self._registry.ids(self.key_subject))

    def add_keys(self, refs: Iterable[int | UUID]) -> None:
        for ref in refs:
            self._add(self.key_subject, ref)

    def add_by_record(self, ref: int | UUID) -> None:
        """For each record of the schema whose subject the source names by topic and record."""
        with self._unless_refused(), suppress(UnknownSchema):
            schema = self._registry.schema(ref)
            for record in schema.format.records(schema):
                if self._registry.latest(f"{self._source}-{record.name}"):
                    self._add(f"{self._output}-{record.name}", ref)

    def follow_keys(self, keys: Sequence[bytes | None], headers: Sequence[Headers]) -> None:
        """Registers the schemas that these keys name. Call it before their records are committed."""
        named, prefixed = (
            {ref for ref in refs if ref not in self._seen} for refs in _key_refs(keys, headers)
        )
        is_due = self._misses < _MOST_MISSES or time.monotonic() - self._asked > _SPACING_SECONDS
        if not ((named or prefixed) and is_due):
            return
        self._asked = time.monotonic()
        with self._unless_refused():
            own = self._registry.ids(f"{self._source}-key")
            self.add_keys(self.lacking_keys())
            others = sorted((named | prefixed).difference(own), key=lambda ref: (ref not in named, int(ref)))
            tried, self._misses = others[: max(0, _MOST_MISSES - self._misses)], self._misses + len(others)
            for ref in tried:
                self.add_by_record(ref)
                with suppress(UnknownSchema):
                    self.add_keys({ref} & named)
        self._seen.update(dict.fromkeys(named | prefixed))

    def _add(self, subject: str, ref: int | UUID) -> None:
        if not self._registry.latest(subject):
            self._registry.accept_any(subject)
        self._registry.adopt(subject, ref)

    @contextmanager
    def _unless_refused(self) -> Iterator[None]:
        try:
            yield
        except (Refused, Blocked) as error:
            log.warning(
                "%s lacks a schema of %s; run `headrace apply`. %s", self._output, self._source, error
            )


def _key_refs(keys: Sequence[bytes | None], headers: Sequence[Headers]) -> tuple[set[int | UUID], ...]:
    """The schemas that headers name, and those that the keys' first bytes would."""
    table, named = HeaderTable.of(headers), set[int | UUID]()
    if KEY_SCHEMA_HEADER in table.names:
        texts = table.last(KEY_SCHEMA_HEADER).unique().to_pylist()
        groups = group_by_framing([b""] * len(texts), [[(SCHEMA_HEADER, one)] for one in texts])
        named = {framing.ref for framing, _ in groups.framed}
    if (low := min(filter(None, keys), default=b"\1"))[0]:
        return named, set()
    if max(filter(None, keys)).startswith(low[:PREFIX_BYTES]):  # Then all start alike.
        keys = [low]
    prefixes = {key[:PREFIX_BYTES] for key in keys if key and not key[0]}
    return named, {int.from_bytes(one) for one in prefixes if len(one) == PREFIX_BYTES and any(one)}
