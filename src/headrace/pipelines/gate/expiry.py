"""The contract's retention in quarantine: every attempt of a record goes, by when it was first quarantined.

The worker that holds slot 0 reads the topic from time to time. It sends an `expire` command for each attempt
that is due, which closes and counts the open ones, and only then deletes them. A pass that is cut short is
made up for by the next.
"""

import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from typing import Any

import msgspec
from confluent_kafka import Message

from headrace.client import headers as h
from headrace.client.catalog import Catalog
from headrace.client.manifest import Manifest
from headrace.client.sending import Sender
from headrace.clock import now_ms, show_time
from headrace.cluster import Cluster
from headrace.errors import HeadraceError
from headrace.formats import load_json, require_version
from headrace.pipelines.gate import commands
from headrace.pipelines.gate.arrivals import FORMAT
from headrace.pipelines.gate.mover import Mover, message_portions
from headrace.pipelines.wirings import applied_topics
from headrace.scans import Partition, offset_of, partition_of

log = logging.getLogger(__name__)

VERSION = 1
_DAY_MS = 86_400_000
_LONGEST_NOTICE_MS = 7 * _DAY_MS
#: In one retention. Each pass may have to copy the records that stay.
_PASSES = 20
_RETRY_MS = 60_000


class Deadlines(msgspec.Struct, frozen=True, kw_only=True):
    """As the catalog keeps them, under `expiry/STREAM`."""

    version: int = VERSION
    #: 0 once the contract has none.
    retention_ms: int
    #: Nothing goes before this time, so that people have notice of a new or shorter retention.
    not_before: int

    def of(self, first_quarantined: int) -> int:
        return max(first_quarantined + self.retention_ms, self.not_before)


def deadlines(catalog: Catalog, manifest: Manifest) -> Deadlines | None:
    """None if nothing expires. Until a worker has seen the retention, the notice counts from now."""
    if not (retention := _retention(manifest)):
        return None
    stored = _stored(catalog, manifest)
    not_before = stored.not_before if stored else 0
    if not (stored and 0 < stored.retention_ms <= retention):
        not_before = max(not_before, now_ms() + min(retention // 2, _LONGEST_NOTICE_MS))
    return Deadlines(retention_ms=retention, not_before=not_before)


class QuarantineExpiry:
    """Makes each pass on a thread of its own. A drain waits for it, and so carries out its commands."""

    def __init__(self, catalog: Catalog, *, drain: bool) -> None:
        self._catalog, self._drain = catalog, drain
        self._thread: threading.Thread | None = None
        #: When the next pass is due, under which retention.
        self._due: tuple[int, int | None] = 0, None

    def run_if_due(self, manifest: Manifest) -> None:
        due, retention = self._due
        if (now_ms() < due and retention == _retention(manifest)) or (
            self._thread and self._thread.is_alive()
        ):
            return
        self._thread = threading.Thread(target=self._run, args=(manifest,), name=f"{manifest.stream} expiry")
        self._thread.start()
        if self._drain:
            self._thread.join()

    def _run(self, manifest: Manifest) -> None:
        retention = _retention(manifest)
        self._due = now_ms() + _RETRY_MS, retention
        try:
            with suppress(_Stopping):
                self._due = expire(self._catalog, manifest, now_ms()), retention
        except HeadraceError as error:
            log.warning("%s: cannot delete expired records now: %s", manifest.topics.quarantine, error)


def expire(catalog: Catalog, manifest: Manifest, now: int) -> int:
    """Makes one pass, and says when the next is due."""

    def changed() -> Deadlines | None:
        wanted, stored = deadlines(catalog, manifest), _stored(catalog, manifest)
        if wanted is None:
            return Deadlines(retention_ms=0, not_before=0) if stored and stored.retention_ms else None
        return None if wanted == stored else wanted

    catalog.update(_key(manifest), changed)
    if (current := deadlines(catalog, manifest)) is None:
        return now + _DAY_MS
    if now < current.not_before:
        when = show_time(current.not_before)
        log.info("%s: from %s, the contract's retention deletes quarantined records", manifest.stream, when)
        return current.not_before
    _Pass(catalog.cluster, manifest, now - current.retention_ms).run()
    return now + max(1_000, min(current.retention_ms // _PASSES, _DAY_MS))


class _Stopping(Exception):
    """The process is about to exit."""


class _Pass:
    def __init__(self, cluster: Cluster, manifest: Manifest, cutoff: int) -> None:
        self._cluster, self._manifest, self._cutoff = cluster, manifest, cutoff
        (topic,) = applied_topics(cluster, manifest.topic_ids, manifest.topics.quarantine)
        self._spans = cluster.spans(topic.partitions)
        #: By replay key, the first quarantine of records whose later attempts lack the header that says it.
        self._firsts: dict[bytes, int] = {}

    def run(self) -> None:
        cuts, must_copy = self._close_entries()
        if self._firsts:
            for _, named in self._attempts():
                if (id := named[h.REPLAY_KEY]) in self._firsts:
                    self._firsts[id] = min(self._firsts[id], int(named[h.QUARANTINED]))
            cuts, must_copy = self._close_entries()
        if must_copy:
            with closing(Mover(self._cluster, self._manifest)) as mover:
                mover.cut(cuts, self._is_due, _require_running)
        elif cuts:
            self._cluster.trim(cuts)

    def _close_entries(self) -> tuple[dict[Partition, int], bool]:
        """Gives the offsets below which all that is due lies, and whether anything there is to stay."""
        cuts, staying, must_copy = dict[Partition, int](), set[Partition](), False
        with Sender(self._cluster.env) as sender:
            for message, named in self._attempts():
                partition = partition_of(message)
                if h.REPLAYED in named and h.FIRST_QUARANTINED not in named:
                    self._firsts.setdefault(named[h.REPLAY_KEY], int(named[h.QUARANTINED]))
                if self._is_due(named):
                    cuts[partition], must_copy = offset_of(message) + 1, must_copy or partition in staying
                    headers = _command(partition.number, named)
                    sender.send(self._manifest.topics.inbox, partition.number, None, b"", headers)
                else:
                    staying.add(partition)
        return cuts, must_copy

    def _attempts(self) -> Iterator[tuple[Message, dict[str, Any]]]:
        for portion in message_portions(self._cluster.read(self._spans, _require_running)):
            for message, headers in zip(portion, h.read_headers(portion)[0], strict=True):
                if h.ENTRY in (named := dict(headers or ())):
                    require_version(int(named[h.FORMAT] or b""), FORMAT, "a quarantined record")
                    yield message, named

    def _is_due(self, named: Mapping[str, Any]) -> bool:
        first = named.get(h.FIRST_QUARANTINED) or named.get(h.QUARANTINED, 0)
        if h.REPLAYED in named and h.FIRST_QUARANTINED not in named:
            first = self._firsts.get(named[h.REPLAY_KEY], first)
        return int(first) <= self._cutoff


def _command(slot: int, named: Mapping[str, Any]) -> h.Headers:
    """The producer and the contract are for the ledger."""
    contract = named[h.CONTRACT].decode(errors="replace")
    command = commands.Command(
        commands.VERSION, "expire", slot, int(named[h.ENTRY]), ("", 0, 0), 0, 0, 0, False, contract
    )
    return [(h.PRODUCER, named.get(h.PRODUCER)), command.header]


def _require_running() -> None:
    if not threading.main_thread().is_alive():
        raise _Stopping


def _retention(manifest: Manifest) -> int | None:
    """A topic that we did not make is its owner's to set."""
    return manifest.retention_ms if manifest.topics.quarantine in manifest.own_topics else None


def _stored(catalog: Catalog, manifest: Manifest) -> Deadlines | None:
    record = catalog.record(key := _key(manifest))
    return load_json(record, Deadlines, VERSION, f"{key} in {catalog.topic}") if record else None


def _key(manifest: Manifest) -> str:
    return f"expiry/{manifest.stream}"
