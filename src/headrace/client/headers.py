"""The names of the headers that Headrace reads and writes. Their values are UTF-8 text."""

Headers = list[tuple[str, bytes | None]]

OURS = "headrace."

# On validated records.
CONTRACT = "headrace.contract"
GEOHASH = "headrace.geohash"
DEGRADED = "headrace.degraded"

# In quarantine; the first two also in the inbox.
SOURCE = "headrace.source"
ARRIVED = "headrace.arrived"
VIOLATIONS = "headrace.violations"
REPLAY_KEY = "headrace.replay-key"
TIMESTAMP = "headrace.timestamp"
BY_REFERENCE = "headrace.by-reference"
FORMAT = "headrace.format"

# How a producer names itself: the only headers of ours that a raw record keeps.
PRODUCER = "headrace.producer"
BUILD = "headrace.build"

CONTENT_TYPE = "content-type"
#: Where `publish` found a record: `trips.csv, line 17`.
ORIGIN = "origin-line"


def text_of(headers: Headers | None, name: str) -> str | None:
    """The last value under `name`."""
    for key, value in reversed(headers or ()):
        if key == name:
            return (value or b"").decode(errors="replace")
    return None
