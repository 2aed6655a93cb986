"""One stream's files beside what an environment has, and the steps that make the two agree.

What `apply` says about a stream's home.
"""

import time
from collections.abc import Iterator

from msgspec.structs import replace

from headrace.catalog import topic_configs
from headrace.catalog.catalog import Catalog
from headrace.catalog.inferred_home import require_usable_home
from headrace.catalog.manifest import (
    MANIFEST_MAX_AGE_SECONDS,
    MajorVersionOutput,
    Manifest,
    OffsetMove,
    StreamKeys,
    StreamTopics,
    TopicLimits,
    TopicOffset,
    digest_of,
    retiring_version,
)
from headrace.catalog.versions import masked_topic, planned_versions, with_versions
from headrace.config.units import milliseconds
from headrace.contracts.stream import Stream
from headrace.core.clock import now_ms
from headrace.core.errors import ConfigError
from headrace.kafka.cluster import Topic
from headrace.ops.apply.subjects import MaskedSubject, SubjectsPlan
from headrace.ops.seek import move_of, places_at
from headrace.schemas.registry import Registry


def _home_changes(applied: StreamKeys, stream: Stream) -> Iterator[str]:
    keys = applied.updated(stream)
    if applied.infers_home and not keys.infers_home:
        yield f"set the home to {', '.join(keys.partitioned) or 'the Kafka key'}"


def _home_notes(applied: StreamKeys, stream: Stream) -> Iterator[str]:
    """About a `partitioned` that describes storage."""
    fields = ", ".join(stream.contract.partitioned)
    if not (stream.keeps_state and fields) or stream.pipeline.home or stream.home:
        return
    if applied.updated(stream).partitioned:
        yield (
            f"the home stays {fields}, so all records with one value of it share a partition; "
            "a stream under a new name would spread them"
        )
    else:
        yield (
            f"`partitioned` on {fields} is taken to describe storage, so records go by their Kafka key, or "
            "else their primary key; `home` in the pipeline chooses otherwise"
        )


def _version_notes(stream: Stream, applied: Manifest, planned: Manifest) -> Iterator[str]:
    served = {planned.of(one).topics.validated for one in stream.versions}
    for topic in sorted(applied.served - served):
        yield f"{topic} gets no more records, and keeps those that it has"
    for topic in sorted(served - applied.served):
        yield f"{topic} gets every record that arrives after this apply, and none that was judged before it"
    if served - applied.served or retiring_version(stream) not in (None, applied.previous):
        yield "workers that run other files stop judging this stream until they are restarted"


_DEFAULT_PARTITIONS = 4
_EXPIRING = ("raw", "validated", "masked")
#: Before the role of a topic that is the previous version's.
_PREVIOUS = "previous "


class StreamApplyPlan:
    """Making one writes nothing."""

    def __init__(self, stream: Stream, catalog: Catalog, registry: Registry) -> None:
        self.stream, self._catalog, self._cluster = stream, catalog, catalog.cluster
        prefix, self._old = self._cluster.env.prefix, catalog.find(stream.name)
        editions = planned_versions(stream, self._old if self._old and self._old.applied else None, prefix)
        topics = StreamTopics.of(stream, prefix, editions[stream.major].since)
        self._roles, self._masked = topics.by_role(), dict[int, MaskedSubject]()
        for version, lead in zip(stream.versions, ("", _PREVIOUS), strict=False):
            self._roles[f"{lead}validated"] = editions[version.major].validated
            if version.mask and (masked := masked_topic(version, prefix, editions[version.major].since)):
                self._roles[f"{lead}masked"] = masked
                self._masked[version.major] = MaskedSubject(
                    registry, masked, version.mask.schema, version.contract.personal
                )
        self._found = self._cluster.topics(self._roles.values())
        manifest, self._editions = self._starting_point(topics), editions
        self.missing = set(self._roles.values()) - self._found.keys()
        manifest = replace(manifest, own_topics=manifest.own_topics | self.missing)
        self._configs = {role: self._cluster.config(n) for role, n in self._roles.items() if n in self._found}
        self._foreign = {role: n for role, n in self._roles.items() if n not in manifest.own_topics}
        for role, name in self._foreign.items():
            topic_configs.require_usable_topic(
                _kind(role), self._found[name], self._configs[role], manifest.partitions
            )
        self._planned = with_versions(manifest, stream, editions)
        self._subjects = SubjectsPlan(stream, registry, self._planned)
        self._lacking = [one.name for one in self._masked.values() if one.lacks_schema(manifest)]
        self._manifest = replace(
            manifest, own_subjects=self._subjects.own.union(self._lacking), raw_level=self._subjects.raw_level
        )
        self._kept = min(filter(None, (one.contract.retention for one in stream.versions)), default=None)
        self._retention = milliseconds(self._kept) if self._kept else None
        configs = topic_configs.configs_by_role(int(self._configs.get("raw", {}).get("max.message.bytes", 0)))
        self._wanted = {role: configs[_kind(role)] for role in self._roles}
        self._wanted["raw"] = {**configs["raw"], **topic_configs.FOR_EVER}

    def changes(self) -> Iterator[str]:
        for role, name in self._roles.items():
            if loss := self._loss(name):
                yield loss
            elif name not in self._found:
                yield f"create topic {name}"
            if role in self._too_small():
                yield f"raise max.message.bytes of {name} to {self._wanted[role]['max.message.bytes']}"
        for subject, version in self._subjects.lacking:
            yield f"register {version.pipeline.schema_file} under {subject}"
        yield from self._mask_changes()
        yield from self._id_changes()
        yield from _home_changes(self._manifest.keys, self.stream)
        yield from map(self._retention_change, self._to_expire())
        if (old := retiring_version(self.stream)) != self._manifest.previous:
            yield f"accept version {old.major} until {old.retires}" if old else "accept one version only"
        if not self._manifest.applied:
            yield f"start reading {self._roles['raw']} at {self.stream.pipeline.start}"

    def notes(self) -> Iterator[str]:
        for role, name in self._foreign.items():
            yield from topic_configs.foreign_topic_warnings(_kind(role), name, self._configs[role])
            if self._retention and _kind(role) in _EXPIRING:
                yield f"{name} is not ours, so the contract's retention is for its owner to set"
        if self._manifest.masked and not self._masked:
            yield f"{self._manifest.masked.topic} gets no more records, and keeps those that it has"
        for topic, fields in self._newly_masked().items():
            if topic in self._found and any(self._cluster.spans(self._found[topic].partitions).values()):
                yield (
                    f"earlier records of {topic} may show {', '.join(fields)}; to be rid of them, "
                    "delete that topic and apply again. Restart the workers"
                )
        if self._manifest.applied:
            yield from _version_notes(self.stream, self._manifest, self._planned)
        yield from self._subjects.notes()
        yield from _home_notes(self._manifest.keys, self.stream)
        if self.stream.observes:
            yield "the mode is observe, so records that break the contract's rules pass"
        yield from (str(finding) for one in self.stream.versions for finding in one.contract.unenforced)

    def execute(self) -> None:
        """Raises Conflict if the manifest has changed since the survey. A new survey can go on."""
        manifest = replace(self._manifest, read_retention_ms=self._read_retention())
        self._catalog.compare_and_set(self._old, manifest)
        for role in self._too_small():
            self._cluster.configure(
                self._roles[role], {"max.message.bytes": self._wanted[role]["max.message.bytes"]}
            )
        missing = {role: name for role, name in self._roles.items() if name not in self._found}
        made = self._cluster.ensure(
            [(n, manifest.partitions, self._wanted[role]) for role, n in missing.items()]
        )
        topics = self._found | made
        if short := [name for name in manifest.topics.internal if topics[name].size < manifest.partitions]:
            raise ConfigError(
                f"{self.stream.name}: another apply made {short[0]} with fewer than {manifest.partitions} "
                "partitions at the same time; delete the stream's new topics, and apply again"
            )
        for role in self._to_expire():
            if _kind(role) != "validated":  # Workers trim that one: see client/retention.py.
                self._cluster.configure(self._roles[role], topic_configs.retention_config(self._retention))
        self._subjects.register()
        editions = self._editions | {one.major: self._registered(one) for one in self.stream.versions}
        done = replace(
            with_versions(manifest, self.stream, editions),
            keys=manifest.keys.updated(self.stream),
            topic_ids={name: topic.id for name, topic in topics.items()},
            moves=manifest.moves + tuple(self._moves(topics)),
            previous=retiring_version(self.stream),
            raw_level=None,
            retention_ms=self._retention,
            limits=_limits({role: self._config_now(role) for role in self._roles}),
        )
        self._catalog.compare_and_set(manifest, done)
        versions_changed = (done.served, done.previous) != (manifest.served, manifest.previous)
        if manifest.applied and (versions_changed or self._newly_masked()):
            time.sleep(MANIFEST_MAX_AGE_SECONDS)

    def repairs(self) -> list[str]:
        """Those of the changes that `repair` makes."""
        losses = filter(None, map(self._loss, self._roles.values()))
        retention = [self._retention_change("raw")] if "raw" in self._to_expire() else []
        return [*losses, *self._mask_changes(), *self._id_changes(), *retention]

    def repair(self) -> None:
        """For files that were applied before. Raises Conflict as `carry_out` does.

        It makes or takes on deleted topics, and corrects masks, schema ids and the raw topic's retention.
        """
        assert self._old
        lost = {role: name for role, name in self._roles.items() if self._loss(name)}
        missing = {role: name for role, name in lost.items() if name in self.missing}
        manifest = replace(
            self._old,
            own_topics=self._old.own_topics | {*missing.values()},
            own_subjects=self._old.own_subjects.union(self._lacking),
            read_retention_ms=self._read_retention(),
        )
        self._catalog.compare_and_set(self._old, manifest)
        wanted = [(name, manifest.partitions, self._wanted[role]) for role, name in missing.items()]
        topics = self._found | self._cluster.ensure(wanted)
        for role in self._to_expire():
            if role == "raw" or (role in lost and _kind(role) != "validated"):
                self._cluster.configure(self._roles[role], topic_configs.retention_config(self._retention))
        editions = dict(manifest.editions)
        for major, subject in self._masked.items():
            if major in editions and editions[major].masked:
                editions[major] = replace(editions[major], masked=subject.register())
        editions |= {major: self._registered(self.stream.at(major)) for major in self._wrong_ids()}
        done = replace(
            manifest,
            editions=editions,
            topic_ids=manifest.topic_ids | {name: topics[name].id for name in lost.values()},
            moves=manifest.moves + tuple(self._moves(topics)),
            limits=_limits({role: self._cluster.config(name) for role, name in self._roles.items()}),
        )
        self._catalog.compare_and_set(manifest, done.at(done.major))

    def _mask_changes(self) -> Iterator[str]:
        for subject in self._lacking:
            yield f"register the masked schema under {subject}"
        for topic, fields in self._newly_masked().items():
            yield f"mask {', '.join(fields)} in {topic}"

    def _newly_masked(self) -> dict[str, list[str]]:
        """By topic."""
        found = {one.topic: one.newly_masked(self._editions[m].masked) for m, one in self._masked.items()}
        return {topic: fields for topic, fields in found.items() if fields}

    def _id_changes(self) -> Iterator[str]:
        for major in self._wrong_ids():
            file = self.stream.at(major).pipeline.schema_file
            yield f"correct the schema id of {file} to {self._subjects.ids[major]}"

    def _wrong_ids(self) -> dict[int, set[int]]:
        """By major version: a stored id that is not the registry's for the very same schema."""
        return {
            major: {edition.schema_id}
            for major, schema_id in self._subjects.ids.items()
            if (edition := self._editions[major]).schema_id != schema_id
            and edition.schema_digest == digest_of(self.stream.at(major).schema)
        }

    def _loss(self, name: str) -> str | None:
        if (known := self._manifest.topic_ids.get(name)) and name not in self._found:
            return f"create topic {name}, which was deleted with all that it held"
        if known and known != self._found[name].id:
            return f"take on topic {name}, which was deleted with all that it held and made again"
        return None

    def _registered(self, version: Stream) -> MajorVersionOutput:
        edition, masked = self._editions[version.major], self._masked.get(version.major)
        schema_id = self._subjects.ids[version.major]
        if self._manifest.applied and edition.validated not in self._manifest.served:
            edition = replace(edition, began=now_ms() + int(MANIFEST_MAX_AGE_SECONDS * 1000))
        return replace(
            edition,
            schema_id=schema_id,
            schema_digest=digest_of(version.schema),
            masked=masked.register() if masked else None,
            schema_ids=edition.schema_ids - self._wrong_ids().get(version.major, set()) | {schema_id},
        )

    def _starting_point(self, topics: StreamTopics) -> Manifest:
        stream, old, raw = self.stream, self._old, self._found.get(topics.raw)
        if stream.pipeline.topics.raw and raw is None:
            raise ConfigError(f"{stream.name}: topics.raw names {topics.raw}, and there is no such topic")
        if old and (old.applied or old.own_topics & self._found.keys()):
            old.require_fixed_parts(stream, self._cluster.env.prefix)
            require_usable_home(self._catalog, old, stream)
            return old
        partitions = stream.pipeline.partitions or (raw.size if raw else _DEFAULT_PARTITIONS)
        first = StreamTopics.of(stream, self._cluster.env.prefix)
        return Manifest(stream=stream.name, partitions=partitions, topics=first, keys=StreamKeys.of(stream))

    def _to_expire(self) -> list[str]:
        """Our own topics whose retention is not yet the contract's.

        Without one, a user's setting stands on an output. On the raw topic it would delete unread records.
        """
        ours = [role for role in self._roles if _kind(role) in _EXPIRING and role not in self._foreign]
        if self._retention != self._manifest.retention_ms:
            return ours
        wanted = {**topic_configs.FOR_EVER, "retention.ms": str(self._retention or -1)}
        return [
            role
            for role in ours
            if (role == "raw" or (self._retention and _kind(role) != "validated"))
            and not wanted.items() <= self._configs.get(role, topic_configs.FOR_EVER).items()
        ]

    def _retention_change(self, role: str) -> str:
        kept = "until they have been read" if role == "raw" else "for ever"
        return f"keep the records of {self._roles[role]} {f'for {self._kept}' if self._retention else kept}"

    def _read_retention(self) -> int | None:
        """What Kafka would have applied to all raw records: the topic's own setting, else the broker's."""
        manifest = self._manifest
        if self._retention or "raw" in self._foreign:
            return None
        kept = int(self._configs.get("raw", topic_configs.FOR_EVER)["retention.ms"])
        if kept in (-1, manifest.retention_ms):
            if manifest.read_retention_ms or ("raw" in self._configs and not manifest.retention_ms):
                return manifest.read_retention_ms
            # The catalog has no retention of its own, and so shows the default with no right on the cluster.
            kept = int(self._cluster.config(self._catalog.topic)["retention.ms"])
        return kept if kept > 0 else None

    def _too_small(self) -> list[str]:
        """Our own outputs that no longer have headroom over the raw topic."""
        return [
            role
            for role, config in self._configs.items()
            if role not in self._foreign
            and int(config["max.message.bytes"]) < int(self._wanted[role].get("max.message.bytes", 0))
        ]

    def _config_now(self, role: str) -> topic_configs.TopicConfig:
        found = self._configs.get(role, self._wanted[role])
        raised = (
            {"max.message.bytes": self._wanted[role]["max.message.bytes"]}
            if role in self._too_small()
            else {}
        )
        return {**found, **raised}

    def _moves(self, topics: dict[str, Topic]) -> Iterator[OffsetMove]:
        manifest = self._manifest
        raw, start = topics[manifest.topics.raw], self.stream.pipeline.start
        if not manifest.applied:
            ours = raw.name in manifest.own_topics
            yield move_of(
                f"start: {start}",
                () if ours and start == "earliest" else places_at(self._cluster, raw.partitions, start),
            )
            return
        for topic in raw, topics[manifest.topics.inbox]:
            if topic.id != manifest.topic_ids[topic.name]:
                yield move_of(
                    f"{topic.name} was made again", tuple(TopicOffset(*p, 0) for p in topic.partitions)
                )


def _limits(configs: dict[str, topic_configs.TopicConfig]) -> TopicLimits:
    outlets = [config for role, config in configs.items() if _kind(role) == "validated"]
    return topic_configs.tightest_limits(
        topic_configs.limits_of(configs | {"validated": config}) for config in outlets
    )


def _kind(role: str) -> str:
    return role.removeprefix(_PREVIOUS)
