"""The home key, which decides the slot that holds a record's state, and the partition of that key.

The partition is the one that Java's default partitioner gives. Stored state depends on all rules here.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Protocol, Self

import polars as pl
from confluent_kafka import murmur2

from headrace.contracts.key_formats import (
    KeyFormat,
    fields_of,
    has_fields,
    is_in_format,
    render,
    schema_id_of,
)
from headrace.schemas.decoder import DecodedBatch
from headrace.schemas.model.keys import column_at, key_text


def key_of(frame: pl.DataFrame, paths: Sequence[str]) -> pl.Series:
    """The fields at `paths` as one key, in UTF-8; null where a lone field is null.

    One field is its own text. Several are joined by `|`, with `\\` before any `|` or `\\` in them, and `\\N`
    for a null.
    """
    parts = [key_text(frame.select(column_at(path)).to_series()) for path in paths]
    if len(parts) == 1:
        return parts[0].cast(pl.Binary)
    escaped = [part.str.replace_many(["\\", "|"], ["\\\\", "\\|"]).fill_null("\\N") for part in parts]
    return pl.select(pl.concat_str(escaped, separator="|")).to_series().cast(pl.Binary)


def keys_by_type(decoded: DecodedBatch, paths: Sequence[Sequence[str]]) -> pl.Series:
    """`key_of` for each row, with the `paths` of its own type. Null for a type that has none."""
    return decoded.by_row(
        [
            key_of(own.columns(key), key) if key else pl.Series(dtype=pl.Binary).clear(len(own.rows))
            for own, key in zip(decoded.types, paths, strict=True)
        ]
    )


class _AppliedKeys(Protocol):
    """A manifest's `keys`."""

    @property
    def partitioned(self) -> tuple[str, ...]: ...

    @property
    def primary(self) -> tuple[str, ...]: ...

    @property
    def primary_by_type(self) -> Mapping[str, tuple[str, ...]]: ...


@dataclass(frozen=True)
class HomeKeyExtractor:
    """Finds records' home keys. `catalog.inferred_home` gives the one that a stream's gate uses."""

    #: The home key's fields. Empty where the Kafka key is the home key.
    fields: tuple[str, ...]
    primary_key: tuple[str, ...]
    #: How the stream's Kafka keys are made from its records, if the gate has found that out.
    key_format: KeyFormat = ()
    #: Whether the home key comes from the record even if that has a Kafka key.
    overrules_keys: bool = False
    #: A Kafka key in one of these formats counts as none.
    spellings: tuple[KeyFormat, ...] = ()
    #: With several record types: the primary key of each, by its name.
    primary_by_type: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @classmethod
    def of(cls, keys: _AppliedKeys) -> Self:
        """Ignores what the gate has inferred. That is enough to choose a partition to produce to."""
        return cls(
            keys.partitioned,
            keys.primary,
            overrules_keys=bool(keys.partitioned),
            primary_by_type=keys.primary_by_type,
        )

    @property
    def paths(self) -> list[str]:
        """The fields that it may read."""
        primary = sum(self.primary_by_type.values(), self.primary_key)
        return [*self.fields, *primary, *fields_of(sum(self.spellings, self.key_format))]

    def reads_values(self, keys: Sequence[bytes | None]) -> bool:
        """False where the Kafka keys are the home keys, so that nothing needs decoding."""
        return self.overrules_keys or bool(self.spellings) or (self._has_primary and None in keys)

    def keys(self, decoded: DecodedBatch, keys: Sequence[bytes | None]) -> list[bytes | None]:
        """Each record's home key. A tombstone, or a record that did not decode, has its Kafka key.

        That takes the schema id of `key_format`, if both are framed.
        """
        if not self.reads_values(keys):
            return list(keys)
        frame = decoded.columns(fields_of(sum(self.spellings, self.key_format)))
        owns = self.own_keys(decoded)
        overrules = self.overrules_keys and has_fields(frame, self.key_format)
        if len(owns) == len(keys) and (overrules or keys.count(None) == len(keys)):
            return owns.to_list()
        homes = list(keys)
        if frame_bytes := schema_id_of(self.key_format):
            for position in set(range(len(keys))).difference(decoded.rows.tolist()):
                if (key := keys[position]) and key[0] == 0:
                    homes[position] = frame_bytes + key[len(frame_bytes) :]
        for spelling in self.spellings:
            given = pl.Series(keys, dtype=pl.Binary).gather(decoded.rows)
            for position in decoded.rows[is_in_format(spelling, frame, given).arg_true()].tolist():
                homes[position] = None
        for position, own in zip(decoded.rows.tolist(), owns.to_list(), strict=True):
            if overrules or homes[position] is None:
                homes[position] = own
        return homes

    def own_keys(self, decoded: DecodedBatch) -> pl.Series:
        """The home key that each row's values give. Where they give none, it is the primary key."""
        primary = [self.primary_by_type.get(own.name, self.primary_key) for own in decoded.types]
        if self.key_format:
            owns = render(self.key_format, decoded.columns(self.paths))
        else:
            owns = keys_by_type(decoded, [self.fields or key for key in primary])
        if owns.null_count() and self._has_primary:
            return owns.fill_null(keys_by_type(decoded, primary))
        return owns

    @property
    def _has_primary(self) -> bool:
        return bool(self.primary_key) or any(self.primary_by_type.values())


def home_partitions(homes: Sequence[bytes | None], partitions: int) -> list[int]:
    """The partition of each home key; -1, which lets the producer choose, where there is none."""
    if all(homes):
        return list(map(murmur2, homes, repeat(partitions)))  # type: ignore[arg-type]
    return [-1 if home is None else murmur2(home, partitions) for home in homes]
