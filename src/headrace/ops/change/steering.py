"""Moving where something reads. In a governed environment that takes an authorised person."""

import getpass
from typing import Any, Literal

from headrace.client.audit_log import AuditLog
from headrace.cluster import Cluster
from headrace.errors import ConfigError
from headrace.governance.events import Steered
from headrace.governance.signatures import Signer


def authorise(
    cluster: Cluster,
    signer: Signer | None,
    action: Literal["seek", "connector.skip", "connector.reset"],
    stream: str,
    reason: str,
    **details: Any,
) -> str:
    """Call it before the act. Gives the name of whoever acts."""
    if not (book := (log := AuditLog(cluster)).book()).governed:
        return getpass.getuser()
    if signer is None:
        raise ConfigError(f"{log.env.name} is governed; give your SSH key with --key")
    log.submit(Steered(action=action, stream=stream, reason=reason, details=details), signer)
    return book.policy.owner(signer.key) or ""
