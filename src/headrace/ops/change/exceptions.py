"""Pauses and overrides."""

from datetime import timedelta
from typing import Any

from headrace.client import brake
from headrace.client.audit_log import AuditLog
from headrace.client.catalog import Catalog
from headrace.clock import now_ms, show_time
from headrace.documents import suggestion
from headrace.durations import milliseconds
from headrace.errors import ConfigError
from headrace.governance import events as e
from headrace.governance.exceptions import files_of, live_overrides
from headrace.governance.signatures import Signer
from headrace.ops.change.trees import checked_out


def set_brake(
    catalog: Catalog,
    stream: str,
    paused: bool,
    reason: str,
    signer: Signer | None = None,
    *,
    by: str | None = None,
) -> bool:
    """False if it stood so already. A governed environment needs a signer."""
    log, action = AuditLog(catalog.cluster), "pause" if paused else "resume"
    if not (book := log.book()).governed:
        return (brake.pause if paused else brake.resume)(catalog, stream, reason, by=by)
    if signer is None:
        raise ConfigError(f"{log.env.name} is governed; give your SSH key with --key to {action} {stream}")
    changes = paused != (stream in book.pauses)
    log.submit((e.Paused if paused else e.Resumed)(stream=stream, reason=reason), signer)
    return (
        brake.move(catalog, stream, action, reason, book.policy.owner(signer.key) or "", signed=True)
        or changes
    )


def override(
    log: AuditLog,
    stream: str,
    rule: str,
    signer: Signer,
    *,
    duration: timedelta,
    reason: str,
    evidence: str,
    field: str | None = None,
) -> str:
    """Gives the override's id."""
    with checked_out(log.governed().tree) as running:
        contract = running.stream(stream).contract
    known = {(one.name, one.field.path) for one in contract.rules} | {
        (one.name, one.path) for one in contract.transitions
    }
    if not any(name == rule and field in (None, path) for name, path in known):
        hint = suggestion(rule, {name for name, _ in known} - {rule})
        raise ConfigError(
            f"the running contract of {stream} has no rule {rule}{f' on {field}' if field else hint}"
        )
    expires = now_ms() + milliseconds(duration)
    body = e.Overridden(
        stream=stream, rule=rule, field=field, expires=expires, reason=reason, evidence=evidence
    )
    return log.submit(body, signer)


def lift(log: AuditLog, stream: str, id: str, signer: Signer, reason: str = "") -> None:
    log.submit(e.Lifted(stream=stream, override=id, reason=reason), signer)


def overrides(log: AuditLog, stream: str) -> list[dict[str, Any]]:
    """Those that are live."""
    book = log.governed()
    return [
        {
            "id": one.id,
            "rule": one.terms.rule,
            "field": one.terms.field,
            "by": one.by,
            "expires": show_time(one.terms.expires),
            "reason": one.terms.reason,
            "evidence": one.terms.evidence,
        }
        for one in live_overrides(book, stream, now_ms(), files_of(book, stream))
    ]
