"""A connection to Redis or Redis Cluster, which does not retry: it answers in time or raises."""

from typing import Any

import redis
from redis import exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry

from headrace.config.settings import without_secrets
from headrace.core.errors import Blocked, Unreachable

TIMEOUT_SECONDS = 3.0

_REASONS = {
    exceptions.BusyLoadingError: "is loading its data",
    exceptions.AuthenticationError: "refuses the login",
    exceptions.NoPermissionError: "does not permit a command or key",
    exceptions.ReadOnlyError: "is read-only",
    exceptions.OutOfMemoryError: "is out of memory",
    exceptions.ResponseError: "refuses to work",
}


class RedisConnection:
    """Connects to the URL's node, and changes to a cluster client if that node redirects."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._client: Any = self._open(redis.Redis)

    def call(self, *command: Any) -> Any:
        """Raises Unreachable or Blocked, whose message quotes neither the login nor the command."""
        try:
            try:
                return self._client.execute_command(*command)
            except exceptions.AskError:  # MOVED is one too.
                self._client = self._open(redis.RedisCluster)
                return self._client.execute_command(*command)
        except (redis.RedisError, exceptions.RedisClusterException, OSError) as error:
            reason = next((text for kind, text in _REASONS.items() if isinstance(error, kind)), None)
            refused = isinstance(error, exceptions.AuthenticationError | exceptions.NoPermissionError)
            raise (Blocked if refused else Unreachable)(
                f"Redis at {without_secrets(self._url)}, which holds the rate limits, "
                f"{reason or 'does not answer'} ({type(error).__name__})"
            ) from None

    def _open(self, kind: Any) -> Any:
        return kind.from_url(
            self._url,
            socket_timeout=TIMEOUT_SECONDS,
            socket_connect_timeout=TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 0),
        )
