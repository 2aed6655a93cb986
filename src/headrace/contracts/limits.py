"""A pipeline's rate limits."""

from collections.abc import Collection, Iterator, Sequence
from typing import Literal

from pydantic import Field, StrictInt

from headrace.documents import Location, Section
from headrace.durations import Duration, milliseconds

_WHOLES = ("stream", "producer")


class RateLimit(Section):
    """A field that is called `stream` or `producer` is told from `headrace.stream` by a dot before it."""

    per: str = "headrace.stream"
    limit: StrictInt = Field(ge=1, le=10**15)
    window: Duration
    action: Literal["quarantine", "throttle"] = "quarantine"
    on_outage: Literal["wait", "allow"] = "wait"

    @property
    def path(self) -> str | None:
        """The field whose values are counted apart, if it is one."""
        return None if self.scope in _WHOLES else self.per.removeprefix(".")

    @property
    def scope(self) -> str:
        """`stream`, `producer`, or a dot and a field's path."""
        whole = self.per.removeprefix("headrace.")
        return whole if whole in _WHOLES else f".{self.per.removeprefix('.')}"

    @property
    def window_ms(self) -> int:
        return milliseconds(self.window)

    @property
    def throttles(self) -> bool:
        return self.action == "throttle"

    @property
    def counter(self) -> str:
        """What is counted. The number is no part of it, so counts outlast a change of that."""
        return f"{self.action}:{self.scope}:{self.window_ms}"


def limit_faults(limits: Sequence[RateLimit], paths: Collection[str]) -> Iterator[tuple[Location, str]]:
    for index, limit in enumerate(limits):
        for key, message in _faults(limit, limits[:index], paths):
            yield ["rateLimits", index, key], message


def _faults(
    limit: RateLimit, above: Sequence[RateLimit], paths: Collection[str]
) -> Iterator[tuple[str, str]]:
    per = limit.per
    if per in _WHOLES and per in paths:
        yield "per", f"{per} is also a field; write .{per} for the field, or headrace.{per} for the {per}"
    if limit.throttles and limit.scope != "stream":
        yield "action", f"throttle would hold up every record for one {per}; use per: stream, or remove it"
    if any(other.counter == limit.counter for other in above):
        yield "window", "a limit above counts the same records over the same window; keep one"
    if above and above[0].on_outage != limit.on_outage:
        yield "onOutage", "one limit that waits holds up the whole stream; give all limits the same onOutage"
