"""Posting alerts to webhooks, in the form that Slack's incoming webhooks take."""

import html
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import httpx
import msgspec

from headrace.config.environment_file import AlertsTable
from headrace.core.clock import show_time
from headrace.ops.monitor.ledger_objectives import show_length
from headrace.ops.monitor.state import Alert

log = logging.getLogger(__name__)

_TIMEOUT = 5.0


def alert_text(stream: str, alert: Alert) -> str:
    breach, result = alert.breach, alert.breach.result
    if alert.event == "end":
        lasted = show_length((alert.time - breach.since) / 1_000)
        return f"{stream}: the breach of {result.rule} ({breach.id}) ended after {lasted}: {result.summary}"
    facts = {
        "contract": result.contract,
        "owner": breach.owner,
        "builds": ", ".join(result.builds),
        "partitions": ", ".join(map(str, result.partitions)),
    }
    known = "; ".join(f"{name} {fact}" for name, fact in facts.items() if fact)
    return f"{stream} breaches {result.rule}: {result.summary}\n{known}\nheadrace ack {stream} {breach.id}"


def payload(stream: str, alert: Alert) -> dict[str, Any]:
    """Slack reads `text` and ignores the rest. Even without markup it acts on `<`, `>` and `&`."""
    return {
        "text": html.escape(alert_text(stream, alert), quote=False),
        "mrkdwn": False,
        "unfurl_links": False,
        "version": 1,
        "id": alert.id,
        "event": alert.event,
        "stream": stream,
        "time": show_time(alert.time),
        "breach": msgspec.to_builtins(alert.breach),
    }


def deliver(stream: str, outbox: Sequence[Alert], hooks: AlertsTable) -> Iterator[Alert]:
    """Yields each alert once it is delivered. A webhook that fails gets no later alert, to keep the order."""
    refusing = set()
    for alert in outbox:
        url = hooks.owners.get(alert.breach.owner or "", hooks.webhook)
        if url in refusing:
            continue
        if url and (failure := _post(url, payload(stream, alert))):
            log.warning("%s: the webhook did not take alert %s (%s); it is kept", stream, alert.id, failure)
            refusing.add(url)
        else:
            yield alert


def _post(url: str, body: dict[str, Any]) -> str | None:
    """Returns what went wrong, if anything. The URL is a secret, so neither that nor httpx's log has it."""
    logging.getLogger("httpx").setLevel(logging.WARNING)
    try:
        answer = httpx.post(url, json=body, headers={"Idempotency-Key": body["id"]}, timeout=_TIMEOUT)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        return type(error).__name__
    return None if answer.is_success else f"status {answer.status_code}"
