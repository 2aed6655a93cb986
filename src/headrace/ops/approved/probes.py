"""What a worker can find out about a resource that has no trial, before it runs that."""

import logging
import time

from headrace.connectors import Reader
from headrace.connectors.feed import Feed
from headrace.contracts.stream import Stream
from headrace.errors import HeadraceError, Refused
from headrace.pipelines.gate.mask_key import secret_in
from headrace.pipelines.gate.plan import redis_for
from headrace.settings import Environment

log = logging.getLogger(__name__)

_PAGE_SECONDS = 30.0


def probe_stream(stream: Stream, env: Environment) -> None:
    if stream.pipeline.masked:
        secret_in(stream.pipeline.masked.key_variable, stream.name)
    if stream.pipeline.rate_limits:
        redis_for(stream, env)


def probe_connector(feed: Feed, *, fetch: bool) -> None:
    """With `fetch`, an API must give its first page. A Python source may use up what it reads."""
    with Reader(api := feed.open_api()) as reader:
        if not (fetch and feed.connector.url):
            return
        deadline = time.monotonic() + _PAGE_SECONDS
        try:
            while reader.read(items=0) is None and time.monotonic() < deadline:
                pass
        except HeadraceError as error:  # It may quote a reply, and the audit keeps what is raised for ever.
            log.error("connector %s: %s", feed.name, error)
            raise Refused(
                f"its first page failed ({type(error).__name__}); the worker's log says why"
            ) from None
        # A budget that the running connector has spent is no fault of the change.
        if time.monotonic() >= deadline and not feed.connector.budget:
            log.error("connector %s: %s", feed.name, api.waiting or "the API does not answer")
            raise Refused(f"its first page did not come in {_PAGE_SECONDS:g} s; the worker's log says why")
