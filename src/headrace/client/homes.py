"""Where a record lives: its home key, and the partition that Java's producer gives that key."""

from collections.abc import Sequence

import polars as pl
from confluent_kafka import murmur2

from headrace.contracts.contract import Contract
from headrace.schemas.canonical import field, key_text
from headrace.schemas.decoder import Decoded


def key_of(frame: pl.DataFrame, paths: Sequence[str]) -> pl.Series:
    """The fields at `paths` as one key, in UTF-8; null where a lone field is null.

    One field is its own text. Several are joined by `|`, with `\\` before any `|` or `\\` in them, and `\\N`
    for a null.
    """
    parts = [key_text(frame.select(field(path)).to_series()) for path in paths]
    if len(parts) == 1:
        return parts[0].cast(pl.Binary)
    escaped = [part.str.replace_many(["\\", "|"], ["\\\\", "\\|"]).fill_null("\\N") for part in parts]
    return pl.select(pl.concat_str(escaped, separator="|")).to_series().cast(pl.Binary)


def home_keys(contract: Contract, decoded: Decoded, keys: Sequence[bytes | None]) -> list[bytes | None]:
    """For each record of a batch: its partitioned field, else its Kafka key, else its primary key."""
    homes = list(keys)
    if paths := contract.partitioned or (contract.primary_key if None in keys else ()):
        owns = key_of(decoded.frame, paths).to_list()
        if contract.partitioned and len(owns) == len(homes):
            return owns
        for position, own in zip(decoded.rows.tolist(), owns, strict=True):
            if contract.partitioned or homes[position] is None:
                homes[position] = own
    return homes


def home_partitions(homes: Sequence[bytes | None], partitions: int) -> list[int]:
    """-1, which lets a producer choose, for a record that has no home key."""
    return [-1 if home is None else murmur2(home, partitions) for home in homes]
