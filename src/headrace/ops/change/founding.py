"""`change init`: putting an environment under its first policy."""

from headrace.client.audit_log import CONFIG, AuditLog
from headrace.client.turns import MESSAGE_BYTES
from headrace.client.workspace import Workspace
from headrace.clock import now_ms
from headrace.connectors.folder import load_connectors
from headrace.errors import Refused
from headrace.governance.book import Book
from headrace.governance.events import Initialised
from headrace.governance.fold import admit
from headrace.governance.requests import signed
from headrace.governance.signatures import Signer
from headrace.ops.apply import apply
from headrace.ops.change.screening import require_no_secrets
from headrace.ops.change.trees import read_tree


def init(workspace: Workspace, log: AuditLog, signer: Signer, *, afresh: bool = False) -> str:
    """Applies the workspace, so that it is what runs, and records it. Gives the digest to pin.

    With `afresh` it begins anew beside an earlier first policy, and applies nothing. That binds only
    readers whose pin is then changed.
    """
    if not afresh and (book := log.book()).governed:
        raise Refused(f"{log.env.name} is governed already, and its pin is {book.pin}")
    workspace.streams(), workspace.joins(), load_connectors(workspace)
    require_no_secrets(tree := read_tree(workspace.root))
    request = signed(Book(), Initialised(files=tree), signer, now_ms(), log.env.name)
    admit(Book(), request, now_ms())
    if not afresh:
        apply(workspace, log.env)
    log.cluster.ensure([(log.topic, 1, CONFIG)])
    wanted, found = {**CONFIG, "max.message.bytes": str(MESSAGE_BYTES)}, log.cluster.config(log.topic)
    if differing := {name: value for name, value in wanted.items() if found.get(name) != value}:
        log.cluster.configure(log.topic, differing)
    AuditLog(log.cluster, founding=request.digest).append(request)
    if not afresh and log.book().pin != request.digest:
        raise Refused(f"someone else put {log.env.name} under a policy meanwhile; see `headrace audit log`")
    return request.digest
