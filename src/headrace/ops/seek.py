"""Moving the place at which a stream reads its raw topic. Every move is kept in the manifest."""

import getpass
from collections.abc import Sequence

from msgspec.structs import replace

from headrace.client.catalog import Catalog, key_of
from headrace.client.join_manifest import JoinManifest
from headrace.client.manifest import OLDEST, Manifest, Move, Place
from headrace.clock import now_ms, parse_time
from headrace.cluster import Cluster
from headrace.contracts.pipeline import check_position
from headrace.errors import ConfigError, Refused
from headrace.governance.signatures import Signer
from headrace.ops.change.steering import authorise
from headrace.ops.status import next_offsets
from headrace.pipelines.ledger import last_entries
from headrace.scans import Partition

PAST_GAP = "past-gap"


def seek(
    catalog: Catalog,
    name: str,
    to: str,
    *,
    partition: int | None = None,
    reason: str = "",
    signer: Signer | None = None,
) -> Move:
    """`to` is `earliest`, `latest`, a time, an offset or `past-gap`. Workers follow within seconds."""
    manifest, cluster = catalog.find_join(name) or catalog.get(name), catalog.cluster
    if isinstance(manifest, JoinManifest) and to != PAST_GAP:
        raise ConfigError(f"{name} is a join, which would pair records twice; it can only seek {PAST_GAP}")
    sources = [cluster.topic(source) for source in manifest.sources]
    partitions = [one for source in sources for one in source.partitions if partition in (None, one.number)]
    if not partitions:
        raise ConfigError(f"{sources[0].name} has partitions 0 to {sources[0].size - 1}")
    if to == PAST_GAP:
        places = _past_gaps(cluster, manifest, partitions)
    elif to.isdecimal():
        places = _at_offset(cluster, partitions, int(to))
    else:
        places = places_at(cluster, partitions, to)
    by = authorise(cluster, signer, "seek", name, reason, to=to, places=places)
    move = replace(move_of(f"seek to {to}" + (f": {reason}" if reason else ""), places), by=by)

    def moved() -> Manifest | JoinManifest | None:
        now = catalog.find_join(name) or catalog.get(name)
        if any(now.topic_ids.get(one.name) != manifest.topic_ids.get(one.name) for one in sources):
            raise Refused(f"a topic that {name} reads was made again meanwhile; nothing was moved")
        return None if move in now.moves else replace(now, moves=(*now.moves, move))

    catalog.update(key_of(manifest), moved)
    return move


def move_of(reason: str, places: Sequence[Place]) -> Move:
    return Move(now_ms(), getpass.getuser(), reason, tuple(places))


def places_at(cluster: Cluster, partitions: list[Partition], position: str) -> list[Place]:
    try:
        check_position(position)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    if position == "earliest":
        return [Place(*partition, OLDEST) for partition in partitions]
    offsets = (
        cluster.ends(partitions)
        if position == "latest"
        else cluster.offsets_at(partitions, parse_time(position))
    )
    return [Place(*partition, offsets[partition]) for partition in partitions]


def _at_offset(cluster: Cluster, partitions: list[Partition], offset: int) -> list[Place]:
    if len(partitions) > 1:
        raise ConfigError("an offset belongs to one partition; name it with --partition")
    ((partition, span),) = cluster.spans(partitions).items()
    if not span.start <= offset <= span.stop:
        raise ConfigError(f"{partition} can be read from offsets {span.start} to {span.stop}")
    return [Place(*partition, offset)]


def _past_gaps(
    cluster: Cluster, manifest: Manifest | JoinManifest, partitions: list[Partition]
) -> list[Place]:
    """Moves only partitions whose next record is gone, so that nothing is judged twice."""
    entries = last_entries(cluster, cluster.topic(manifest.topics.ledger).partitions)
    spans = cluster.spans(partitions)
    places = [
        Place(*partition, OLDEST if offset < spans[partition].start else spans[partition].stop)
        for partition, offset in next_offsets(manifest, entries, spans).items()
        if not spans[partition].start <= offset <= spans[partition].stop
    ]
    if not places:
        raise Refused("there is no gap; nothing was moved")
    return places
