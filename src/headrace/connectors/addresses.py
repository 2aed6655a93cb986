"""Items' keys and home partitions. Decoding whole items to find them would take most of a walk's time."""

from collections.abc import Sequence
from typing import Any

import msgspec

from headrace.client.homes import home_partitions
from headrace.client.inlet import Inlet
from headrace.connectors.items import Item
from headrace.contracts.stream import Stream

_PLAIN: dict[str, Any] = {"string": str | int, "int": int, "long": int}


class Addresses:
    """Reads the home field alone where it is plain text or a whole number, and otherwise asks the inlet."""

    def __init__(self, stream: Stream, inlet: Inlet, partitions: int) -> None:
        self._inlet, self._partitions = inlet, partitions
        self._partitioned = bool(inlet.home.fields)
        self._decoder = _home_decoder(stream, inlet.home.fields or inlet.home.primary_key)

    def of(self, items: Sequence[Item]) -> Sequence[tuple[bytes | None, int]]:
        values, keys = [item.value for item in items], [item.key for item in items]
        if (homes := self._homes(values, keys)) is None:
            return self._inlet.address(values, keys)
        size, partitions = self._inlet.topic.size, home_partitions(homes, self._partitions)
        return [
            (home if key is None else key, partition % size)
            for key, home, partition in zip(keys, homes, partitions, strict=True)
        ]

    def _homes(self, values: list[bytes], keys: list[bytes | None]) -> list[bytes] | None:
        if self._decoder is None or not (self._partitioned or keys.count(None) == len(keys)):
            return None
        try:
            return [str(one.home).encode() for one in map(self._decoder.decode, values)]
        except (msgspec.DecodeError, RecursionError):
            return None


def _home_decoder(stream: Stream, paths: tuple[str, ...]) -> msgspec.json.Decoder[Any] | None:
    for field in stream.schema.root.fields:
        node = field.type.inner if field.type.kind == "optional" else field.type
        if paths == (field.name,) and node.kind in _PLAIN and not node.logical:
            shape = msgspec.defstruct("Home", [("home", _PLAIN[node.kind])], rename={"home": field.name})
            return msgspec.json.Decoder(shape)
    return None
