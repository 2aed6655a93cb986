"""The fingerprints by which dedupe tells a repeat from a record with the same identity and other values.

A digest leaves out fields that are at their defaults, so that adding a field does not change it, and it holds
no type names. So two digests can be compared only under the same defaults and names: a `FingerprintBasis`.
A fingerprint is a digest XOR the hash of its basis, and a record can be fingerprinted under the basis of an
earlier record. Version 1 was the bare digest, so no fingerprint of version 2 is ever taken for one.
"""

from collections.abc import Collection, Iterator
from functools import cache, lru_cache
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from headrace.schemas.decoder import DecodedBatch
from headrace.schemas.format import DecodedGroup
from headrace.schemas.forms import FormOptions, blank_form, digest
from headrace.schemas.model.resolution import matched, sources
from headrace.schemas.model.types import Type, within
from headrace.schemas.stored import StoredRecords

FingerprintArray = NDArray[np.uint64]


class FingerprintBasis(NamedTuple):
    """What a digest depends on besides the values. It is stored; each member is sorted by path."""

    #: The form of each field's default.
    defaults: tuple[tuple[str, bytes], ...]
    #: The reader's fields that the writer lacks.
    absent: tuple[str, ...]
    #: The writer's name for each record type. JSON names none.
    names: tuple[tuple[str, str], ...]


class Fingerprinter:
    def __init__(self, decoded: DecodedBatch, ignore: Collection[str]) -> None:
        self._decoded, self._options = decoded, FormOptions(frozenset(ignore))
        self._bases = [_basis(part.type, part.writer, self._options) for part in decoded.parts]
        self._digests: dict[tuple[StoredRecords, FormOptions, bool], FingerprintArray] = {}
        counts = cache(lambda path: not any(within(path, ignored) for ignored in ignore))
        #: By position: a hash of the JSON times that were truncated in the columns.
        self._cut = {
            at: xxh3_64_intdigest(" ".join(sorted(texts)).encode())
            for at, times in decoded.cut.items()
            if (texts := [text for path, text in times if counts(path)])
        }

    def own(self) -> Iterator[tuple[DecodedGroup, FingerprintBasis, FingerprintArray]]:
        """Each group's fingerprints, under its own basis."""
        for part, basis in zip(self._decoded.parts, self._bases, strict=True):
            yield part, basis, self._whole(part, self._options) ^ _hash(basis)

    def under(self, other: FingerprintBasis | None) -> Iterator[tuple[DecodedGroup, FingerprintArray]]:
        """What each group's records would have had under another basis, or in version 1 for None.

        Leaves out the groups that have that basis, and those of another record type.
        """
        for part, basis in zip(self._decoded.parts, self._bases, strict=True):
            if other is None:
                yield part, self._digest(part, _version_1(part.type, self._options))
            elif other != basis and (options := _options_for(part.type, basis, other, self._options)):
                stored = part.stored.declaring(frozenset(path for path, _ in other.defaults))
                yield part, self._whole(part._replace(stored=stored), options) ^ _hash(other)

    def _whole(self, part: DecodedGroup, options: FormOptions) -> FingerprintArray:
        """The digests, including what the columns do not hold: unknown keys, marks and truncated times."""
        decoded = self._decoded
        found = self._digest(part, options, with_unknown_keys=part.unknown is not None)
        if decoded.whole or decoded.marks:
            found = found.copy()
            for row, position in enumerate(part.positions.tolist()):
                if position in decoded.whole:
                    found[row] = digest(part.type, decoded.whole[position], options)
                if position in decoded.marks:
                    found[row] ^= np.uint64(xxh3_64_intdigest(decoded.marks[position]))
        if self._cut:
            found = found ^ np.array([self._cut.get(at, 0) for at in part.positions.tolist()], np.uint64)
        return found

    def _digest(
        self, part: DecodedGroup, options: FormOptions, with_unknown_keys: bool = False
    ) -> FingerprintArray:
        if (key := (part.stored, options, with_unknown_keys)) not in self._digests:
            self._digests[key] = part.stored.digests(options, part.unknown if with_unknown_keys else None)
        return self._digests[key]


@lru_cache(maxsize=1024)
def _basis(stored: Type, writer: Type | None, options: FormOptions) -> FingerprintBasis:
    fields = [field for node in stored.walk() for field in node.fields]
    records = [pair for pair in matched(writer, stored) if pair[1].kind == "record"] if writer else []
    absent = {
        field.type.path
        for written, read in records
        for field, source in zip(read.fields, sources(written, read), strict=True)
        if source is None
    }
    return FingerprintBasis(
        tuple(sorted({f.type.path: blank_form(f, f.type.path, options) for f in fields}.items())),
        tuple(sorted(absent)),
        tuple(sorted({(read.path, written.name) for written, read in records})),
    )


@lru_cache(maxsize=1024)
def _hash(basis: FingerprintBasis) -> np.uint64:
    return np.uint64(xxh3_64_intdigest(msgspec.msgpack.encode(basis)))


@lru_cache(maxsize=1024)
def _version_1(stored: Type, options: FormOptions) -> FormOptions:
    """The same options where version 1 had the same forms, so that the digests are made once."""
    differs = any(node.added_symbols or node.kind == "union" for node in stored.walk())
    return options._replace(added_symbols=False, exact_branches=False) if differs else options


@lru_cache(maxsize=1024)
def _options_for(
    stored: Type, own: FingerprintBasis, other: FingerprintBasis, options: FormOptions
) -> FormOptions | None:
    """None if the two are of different record types."""
    for node in stored.walk():
        if node.kind == "record" and not _same_type(node, own, other):
            return None
    # A field that neither writer has is at its default, whatever that is now.
    unwritten, defaults = set(own.absent) & set(other.absent), dict(own.defaults)
    theirs = frozenset(pair for pair in other.defaults if pair[0] not in unwritten)
    agree = all(defaults.get(path, blank) == blank for path, blank in theirs)
    return options if agree else options._replace(defaults=theirs)


def _same_type(reader: Type, own: FingerprintBasis, other: FingerprintBasis) -> bool:
    """An alias is an earlier name of the reader's type. Two different aliases may be two types."""
    ours, theirs = ({name for path, name in one.names if path == reader.path} for one in (own, other))
    if not (ours and theirs) or ours & theirs:
        return True
    return reader.name in ours | theirs and not (ours | theirs).isdisjoint(reader.aliases)
