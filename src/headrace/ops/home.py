"""What `apply` says about a stream's home."""

from collections.abc import Iterator

from headrace.client.manifest import Keys
from headrace.contracts.stream import Stream


def home_changes(applied: Keys, stream: Stream) -> Iterator[str]:
    keys = applied.updated(stream)
    if applied.infers_home and not keys.infers_home:
        yield f"set the home to {', '.join(keys.partitioned) or 'the Kafka key'}"


def home_notes(applied: Keys, stream: Stream) -> Iterator[str]:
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
