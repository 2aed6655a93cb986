"""The home key, which decides the slot that holds a record's state, and the partition of that key.

The partition is the one that Java's default partitioner gives. Stored state depends on all rules here.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Protocol, Self

import polars as pl
from confluent_kafka import murmur2

from headrace.contracts.key_formats import KeyFormat, fields_of, has_fields, render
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


class _AppliedKeys(Protocol):
    """A manifest's `keys`."""

    @property
    def partitioned(self) -> tuple[str, ...]: ...

    @property
    def primary(self) -> tuple[str, ...]: ...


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

    @classmethod
    def of(cls, keys: _AppliedKeys) -> Self:
        """Ignores what the gate has inferred. That is enough to choose a partition to produce to."""
        return cls(keys.partitioned, keys.primary, overrules_keys=bool(keys.partitioned))

    @property
    def paths(self) -> list[str]:
        """The fields that it may read."""
        return [*self.fields, *self.primary_key, *fields_of(sum(self.spellings, self.key_format))]

    def reads_values(self, keys: Sequence[bytes | None]) -> bool:
        """False where the Kafka keys are the home keys, so that nothing needs decoding."""
        return self.overrules_keys or bool(self.spellings) or (bool(self.primary_key) and None in keys)

    def keys(self, decoded: DecodedBatch, keys: Sequence[bytes | None]) -> list[bytes | None]:
        """Each record's home key. A tombstone, or a record that did not decode, has its Kafka key."""
        if not self.reads_values(keys):
            return list(keys)
        owns = self.own_keys(frame := decoded.columns(self.paths))
        overrules = self.overrules_keys and has_fields(frame, self.key_format)
        if len(owns) == len(keys) and (overrules or keys.count(None) == len(keys)):
            return owns.to_list()
        homes = list(keys)
        for spelling in self.spellings:
            given = pl.Series(keys, dtype=pl.Binary).gather(decoded.rows)
            for position in decoded.rows[(render(spelling, frame) == given).arg_true()].tolist():
                homes[position] = None
        for position, own in zip(decoded.rows.tolist(), owns.to_list(), strict=True):
            if overrules or homes[position] is None:
                homes[position] = own
        return homes

    def own_keys(self, frame: pl.DataFrame) -> pl.Series:
        """The home key that each row's values give. Where they give none, it is the primary key."""
        if self.key_format:
            owns = render(self.key_format, frame)
        else:
            owns = key_of(frame, self.fields or self.primary_key)
        if owns.null_count() and self.primary_key:
            return owns.fill_null(key_of(frame, self.primary_key))
        return owns


def home_partitions(homes: Sequence[bytes | None], partitions: int) -> list[int]:
    """The partition of each home key; -1, which lets the producer choose, where there is none."""
    if all(homes):
        return list(map(murmur2, homes, repeat(partitions)))  # type: ignore[arg-type]
    return [-1 if home is None else murmur2(home, partitions) for home in homes]
