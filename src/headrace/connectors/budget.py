"""A number of requests for a length of time, shared by all processes through Redis."""

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from headrace.connectors.sections import Budget
from headrace.durations import milliseconds
from headrace.errors import Blocked, ConfigError

# The list holds the time of each request in the window, in microseconds by Redis's clock.
# Returns 0 after taking a place, else the microseconds until one is free.
_TAKE = """
local limit, window = tonumber(ARGV[1]), tonumber(ARGV[2]) * 1000
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local blocking = redis.call('LINDEX', KEYS[1], limit - 1)
if blocking and blocking + window > now then
    return math.min(blocking + window - now, window)
end
redis.call('LPUSH', KEYS[1], string.format('%.0f', now))
while redis.call('LINDEX', KEYS[1], -1) + window <= now do
    redis.call('RPOP', KEYS[1])
end
redis.call('PEXPIRE', KEYS[1], ARGV[2])
return 0
"""
_OUTAGE_PAUSE = 0.5


class SharedBudget:
    """A sliding window: no stretch of `per` holds more than `requests` grants."""

    def __init__(self, budget: Budget, default_name: str, url: str | None, prefix: str) -> None:
        if url is None:
            raise ConfigError("budget needs Redis; name one in the environment, or remove budget")
        self._arguments = [budget.requests, milliseconds(budget.per)]
        self._key = f"{prefix}headrace:budget:1:{budget.name or default_name}:{milliseconds(budget.per)}"
        self._redis = redis.Redis.from_url(
            url, socket_timeout=5, socket_connect_timeout=5, retry=Retry(NoBackoff(), 0)
        )
        self._take = self._redis.register_script(_TAKE)

    def take(self) -> tuple[float, str] | None:
        """None if a request may go. Else the seconds to wait before asking again, and why. Raises Blocked."""
        try:
            wait = int(self._take([self._key], self._arguments))
        except (redis.AuthenticationError, redis.exceptions.NoPermissionError) as error:
            raise Blocked(
                f"Redis, which holds the request budget, refuses the login ({type(error).__name__})"
            ) from None
        except redis.RedisError as error:
            return (
                _OUTAGE_PAUSE,
                f"Redis, which holds the request budget, does not answer ({type(error).__name__})",
            )
        return (wait / 1e6, "the request budget is spent") if wait else None

    def close(self) -> None:
        self._redis.connection_pool.disconnect(inuse_connections=False)
