"""A join's last stage: write each pair of held records as a match."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.catalog.join_manifest import JoinManifest
from headrace.contracts.join import Join
from headrace.kafka import headers as h
from headrace.kafka.records import OutputRecord
from headrace.pipelines.join.index import Numbers, PointPairs
from headrace.pipelines.join.points import LEFT, RIGHT, JoinSource, unpack_payload
from headrace.schemas.key_decoder import KEY_SCHEMA_HEADER

log = logging.getLogger(__name__)

#: The headers of a match that name its records' types, where a side has several.
LEFT_TYPE, RIGHT_TYPE = "headrace.left-type", "headrace.right-type"
_UNMATCHED = "%d held records of %s match nothing: %s"


class _SideRecords(NamedTuple):
    """One side of each pair, as parallel arrays."""

    types: NDArray[np.str_]
    keys: NDArray[np.object_]
    key_schemas: NDArray[np.object_]
    #: Unframed, in the format of the matches.
    values: NDArray[np.object_]


class MatchWriter:
    def __init__(self, join: Join, manifest: JoinManifest, sources: Sequence[JoinSource]) -> None:
        """`sources` are by side."""
        self._join, self._manifest, self._sources = join, manifest, sources

    def write(self, pairs: PointPairs, payloads: Callable[[Numbers], list[bytes]]) -> list[OutputRecord]:
        """A match has its left record's key, and goes to the partition that Java's producer would choose."""
        lefts, rights = self._side(LEFT, pairs.left, payloads), self._side(RIGHT, pairs.right, payloads)
        matches, manifest = dict[int, OutputRecord](), self._manifest
        for (left, right), schema in self._join.schemas.items():
            own = np.flatnonzero((lefts.types == left) & (rights.types == right))
            fields = zip(lefts.values[own], rights.values[own], pairs.metres[own].tolist(), strict=True)
            prefix = schema.prefix(manifest.schema_ids.get(schema.name, manifest.schema_id))
            names: h.Headers = [(LEFT_TYPE, left.encode()), (RIGHT_TYPE, right.encode())]
            headers = names if any(side.members for side in self._join.sides) else []
            written = zip(
                own.tolist(), schema.format.write_pairs(prefix, fields), lefts.keys[own], strict=True
            )
            matches |= {at: (value, key, -1, 0, headers) for at, value, key in written}
        for at in np.flatnonzero(lefts.key_schemas).tolist():
            if match := matches.get(at):
                matches[at] = *match[:4], [*match[4], (KEY_SCHEMA_HEADER, lefts.key_schemas[at])]
        return list(map(matches.__getitem__, sorted(matches)))

    def _side(self, side: int, numbers: Numbers, payloads: Callable[[Numbers], list[bytes]]) -> _SideRecords:
        """Each record is read once, however often it is named. It may be of an earlier schema."""
        distinct, inverse = np.unique(numbers, return_inverse=True)
        held, source = list(map(unpack_payload, payloads(distinct))), self._sources[side]
        first = source.stream.types[0].type_name
        types = np.array([one.type or first for one in held], np.str_)
        keys, values = np.array([one.key for one in held], object), np.empty(len(held), object)
        for name, schema in self._join.side_schemas[side].items():
            own, transcoder = np.flatnonzero(types == name).tolist(), source.transcoders[name]
            if lost := _unreadable(source, {at: held[at].value for at in own}, transcoder.prefix):
                types[lost], own = "", sorted({*own} - {*lost})
            values[own] = np.array(transcoder.unframed([held[at].value for at in own], schema), object)
        if removed := np.isin(types, ["", *self._join.side_schemas[side]], invert=True).sum():
            log.warning(_UNMATCHED, removed, source.stream.name, "their type is no longer joined")
        key_schemas = np.array([one.key_schema for one in held], object)
        return _SideRecords(types[inverse], keys[inverse], key_schemas[inverse], values[inverse])


def _unreadable(source: JoinSource, values: dict[int, bytes], prefix: bytes) -> list[int]:
    """Those that were held under an earlier schema, and that today's cannot read."""
    earlier = [at for at, value in values.items() if not value.startswith(prefix)]
    decoded = earlier and source.held_decoder.decode([values[at] for at in earlier], [None] * len(earlier))
    if lost := [earlier[at] for at in (*decoded.violations, *decoded.others)] if decoded else []:
        log.warning(_UNMATCHED, len(lost), source.stream.name, "its schema cannot read them")
    return lost
