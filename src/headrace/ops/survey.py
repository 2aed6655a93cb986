"""One stream's files beside what an environment has, and the steps that make the two agree."""

from collections.abc import Iterator

from msgspec.structs import replace

from headrace.client.catalog import Catalog
from headrace.client.manifest import Keys, Manifest, Move, Place, Topics, digest_of
from headrace.cluster import Topic
from headrace.contracts.stream import Stream
from headrace.durations import milliseconds
from headrace.errors import ConfigError
from headrace.ops import layout
from headrace.ops.masked import MaskedSubject, masked_topic
from headrace.ops.seek import move_of, places_at
from headrace.ops.subjects import survey_subjects
from headrace.schemas.registry import Registry

_DEFAULT_PARTITIONS = 4
_EXPIRING = ("raw", "validated", "masked")


class StreamSurvey:
    """Making one writes nothing."""

    def __init__(self, stream: Stream, catalog: Catalog, registry: Registry) -> None:
        self.stream, self._catalog, self._cluster = stream, catalog, catalog.cluster
        topics = Topics.of(stream, self._cluster.env.prefix)
        masked = masked_topic(stream, self._cluster.env.prefix)
        self._masked = MaskedSubject(registry, masked, stream.mask.schema) if masked and stream.mask else None
        self._roles = topics.by_role() | ({"masked": masked} if masked else {})
        self._found = self._cluster.topics(self._roles.values())
        self._old = catalog.find(stream.name)
        manifest = self._starting_point(topics)
        self.missing = set(self._roles.values()) - self._found.keys()
        manifest = replace(manifest, own_topics=manifest.own_topics | self.missing)
        self._configs = {role: self._cluster.config(n) for role, n in self._roles.items() if n in self._found}
        self._foreign = {role: n for role, n in self._roles.items() if n not in manifest.own_topics}
        for role, name in self._foreign.items():
            layout.require_usable(role, self._found[name], self._configs[role], manifest.partitions)
        self._subjects = survey_subjects(stream, registry, manifest)
        self._lacking = [self._masked.name] if self._masked and self._masked.lacks_schema(manifest) else []
        self._manifest = replace(manifest, own_subjects=self._subjects.own.union(self._lacking))
        self._retention = milliseconds(stream.contract.retention) if stream.contract.retention else None
        self._wanted = layout.configs(int(self._configs.get("raw", {}).get("max.message.bytes", 0)))

    def changes(self) -> Iterator[str]:
        for role, name in self._roles.items():
            known = self._manifest.topic_ids.get(name)
            if name not in self._found:
                yield f"create topic {name}" + (", which was deleted with all that it held" if known else "")
            elif known not in (None, self._found[name].id):
                yield f"take on topic {name}, which was deleted with all that it held and made again"
            if role in self._too_small():
                yield f"raise max.message.bytes of {name} to {self._wanted[role]['max.message.bytes']}"
        for subject in self._subjects.lacking:
            yield f"register {self.stream.pipeline.schema_file} under {subject}"
        for subject in self._lacking:
            yield f"register the masked schema under {subject}"
        kept = f"for {self.stream.contract.retention}" if self._retention else "as by default"
        for role in self._to_expire():
            yield f"keep the records of {self._roles[role]} {kept}"
        if not self._manifest.applied:
            yield f"start reading {self._roles['raw']} at {self.stream.pipeline.start}"

    def notes(self) -> Iterator[str]:
        for role, name in self._foreign.items():
            yield from layout.cautions(role, name, self._configs[role])
            if self._retention and role in _EXPIRING:
                yield f"{name} is not ours, so the contract's retention is for its owner to set"
        if self._manifest.masked and not self._masked:
            yield f"{self._manifest.masked.topic} gets no more records, and keeps those that it has"
        yield from map(str, self.stream.contract.unenforced)

    def carry_out(self) -> None:
        manifest = self._manifest
        if manifest != self._old:
            self._catalog.put(manifest)
        for role in self._too_small():
            self._cluster.configure(
                self._roles[role], {"max.message.bytes": self._wanted[role]["max.message.bytes"]}
            )
        missing = {role: name for role, name in self._roles.items() if name not in self._found}
        made = self._cluster.ensure(
            [(n, manifest.partitions, self._wanted[role]) for role, n in missing.items()]
        )
        topics = self._found | made
        for role in self._to_expire():
            if role != "validated":  # Workers trim that one: see client/retention.py.
                self._cluster.configure(self._roles[role], layout.expiry(role, self._retention))
        done = replace(
            manifest,
            keys=Keys.of(self.stream),
            topic_ids={name: topic.id for name, topic in topics.items()},
            moves=manifest.moves + tuple(self._moves(topics)),
            schema_id=self._subjects.register(),
            schema_digest=digest_of(self.stream.schema),
            masked=self._masked.register() if self._masked else None,
            retention_ms=self._retention,
            limits=layout.limits({role: self._config_now(role) for role in self._roles}),
        )
        if done != manifest:
            self._catalog.put(done)

    def _starting_point(self, topics: Topics) -> Manifest:
        stream, old, raw = self.stream, self._old, self._found.get(topics.raw)
        if stream.pipeline.topics.raw and raw is None:
            raise ConfigError(f"{stream.name}: topics.raw names {topics.raw}, and there is no such topic")
        if old and (old.applied or old.own_topics & self._found.keys()):
            old.require_fixed_parts(stream, self._cluster.env.prefix)
            return old
        partitions = stream.pipeline.partitions or (raw.size if raw else _DEFAULT_PARTITIONS)
        return Manifest(stream=stream.name, partitions=partitions, topics=topics, keys=Keys.of(stream))

    def _to_expire(self) -> list[str]:
        """Our own topics whose retention is not yet the contract's. Without one, a user's setting stands."""
        ours = [role for role in _EXPIRING if role in self._roles and role not in self._foreign]
        if self._retention != self._manifest.retention_ms:
            return ours
        kept = {role: config["retention.ms"] for role, config in self._configs.items() if role != "validated"}
        astray = [role for role in ours if role != "validated" and kept.get(role) != str(self._retention)]
        return astray if self._retention else []

    def _too_small(self) -> list[str]:
        """Our own outputs that no longer have headroom over the raw topic."""
        return [
            role
            for role, config in self._configs.items()
            if role not in self._foreign
            and int(config["max.message.bytes"]) < int(self._wanted[role].get("max.message.bytes", 0))
        ]

    def _config_now(self, role: str) -> layout.Config:
        found = self._configs.get(role, self._wanted[role])
        raised = (
            {"max.message.bytes": self._wanted[role]["max.message.bytes"]}
            if role in self._too_small()
            else {}
        )
        return {**found, **raised}

    def _moves(self, topics: dict[str, Topic]) -> Iterator[Move]:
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
                yield move_of(f"{topic.name} was made again", tuple(Place(*p, 0) for p in topic.partitions))
