"""The change events that the rows of a fixture stand for."""

from typing import Any

from headrace.contracts.stream import Stream
from headrace.core.errors import ConfigError
from headrace.schemas.model.json_data import to_json

_OP, _POSITION = "headrace.op", "headrace.position"
_OPS = {"create": "c", "update": "u", "read": "r", "delete": "d", "truncate": "t"}


class FixtureEvents:
    """The table of one case, as PostgreSQL would report it under REPLICA IDENTITY FULL."""

    def __init__(self, stream: Stream) -> None:
        self._key, self._position = stream.contract.primary_key, 0
        self._rows: dict[bytes | None, dict[str, Any]] = {}
        #: By key and position.
        self._events: dict[tuple[bytes | None, int], dict[str, Any]] = {}
        self._last_key: bytes | None = None

    def of(self, record: dict[str, Any], is_tombstone: bool) -> tuple[bytes | None, dict[str, Any]]:
        """The Kafka key and the event. A tombstone has the key of the event before it. Raises ConfigError."""
        row = {name: value for name, value in record.items() if name not in (_OP, _POSITION)}
        key = to_json({name: row.get(name) for name in self._key}) if self._key else None
        if is_tombstone:
            return self._last_key or key, {}
        position, before = record.get(_POSITION, self._position + 1), self._rows.get(key)
        op = _OPS.get(str(record.get(_OP, "update" if before and key else "create")))
        if not op or type(position) is not int:
            raise ConfigError(f"{_OP} is one of {', '.join(_OPS)}, and {_POSITION} a whole number")
        self._position, self._last_key = max(self._position, position), key
        after = None if op in "dt" else row
        if (sent := self._events.get((key, position))) and sent["after"] == after:
            return key, sent
        event = {"op": op, "before": {"u": before, "d": before or row}.get(op), "after": after}
        self._events[key, position] = event = event | {"source": {"connector": "postgresql", "lsn": position}}
        self._rows = {} if op == "t" else self._rows | {key: after or {}}
        return None if op == "t" else key, event
