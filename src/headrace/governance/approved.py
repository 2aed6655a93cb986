"""The files that commands and the console go by: those that the workers run."""

from functools import lru_cache

from headrace.contracts.workspace import Workspace
from headrace.governance.audit_log import AuditLog
from headrace.governance.chain import ChainHead
from headrace.governance.files import checkout
from headrace.governance.versions import doubts_of


def running_workspace(log: AuditLog, folder: Workspace) -> Workspace:
    """The approved files of a governed environment, and else the folder's."""
    with log.lock:
        if not (book := log.book()).governed:
            return folder
        return _undoubted(log, book.head) if doubts_of(book, book.history) else checkout(log.env, book.tree)


@lru_cache(maxsize=1)
def _undoubted(log: AuditLog, _: ChainHead) -> Workspace:
    """A doubted version may have shed a personal field's tag."""
    from headrace.governance.approved_config import ApprovedConfig

    return ApprovedConfig(log).whole
