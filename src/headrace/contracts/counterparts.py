"""The other stream of a reconciliation, which only the whole workspace can vouch for."""

from collections.abc import Mapping

import polars as pl

from headrace.contracts.objectives import Counterpart
from headrace.contracts.stream import Stream
from headrace.documents import suggestion
from headrace.schemas.canonical import field


def counterpart_fault(other: Counterpart, streams: Mapping[str, Stream]) -> str | None:
    if other.stream not in streams:
        return f"there is no stream {other.stream}{suggestion(other.stream, streams)}"
    if other.sums:
        schema, path = streams[other.stream].schema, other.sums[1]
        plain = path in schema.paths and not set(path) & set("[{")
        if not plain or not pl.DataFrame(schema=schema.columns).select(field(path)).dtypes[0].is_numeric():
            return f"{other.stream} has no number {path} outside any array or map; name one as theirField"
    return None
