"""The workspace and environment that a command runs in. Imports wait until a command needs them."""

from pathlib import Path
from typing import TYPE_CHECKING

from headrace.errors import Unreachable

if TYPE_CHECKING:
    from headrace.client.audit_log import AuditLog
    from headrace.client.catalog import Catalog
    from headrace.client.display import Display
    from headrace.client.workspace import Workspace
    from headrace.contracts.stream import Stream


def open_workspace(*names: str) -> "Workspace":
    """Raises ConfigError unless this is a workspace, and has the streams or joins that are named."""
    from headrace.client.workspace import Workspace

    return _having(Workspace(Path.cwd()), names)


def open_running(env_name: str, *names: str) -> "Workspace":
    """As `open_workspace`; but of a governed environment, the approved files and not the folder's."""
    from headrace.client.workspace import Workspace
    from headrace.ops.approved.running import running_workspace

    folder = Workspace(Path.cwd())
    try:
        return _having(running_workspace(open_log(env_name), folder), names)
    except Unreachable:
        if (folder.root / "pipelines").exists() or not (folder.root / "headrace.toml").exists():
            _having(folder, names)  # The wrong folder, or a wrong name, is the better answer.
        raise


def _having(workspace: "Workspace", names: tuple[str, ...]) -> "Workspace":
    for name in names or workspace.names():
        workspace.pipeline_file(name)
    return workspace


def open_catalog(env_name: str) -> "Catalog":
    from headrace.client.catalog import Catalog
    from headrace.cluster import Cluster
    from headrace.settings import load_environment

    return Catalog(Cluster(load_environment(Path.cwd(), env_name)))


def open_log(env_name: str) -> "AuditLog":
    from headrace.client.audit_log import AuditLog

    return AuditLog(open_catalog(env_name).cluster)


def open_display(stream: "Stream", env_name: str, command: str, reveal: bool, reason: str) -> "Display":
    """For a command with `reveal_options`. A reveal is in the audit before this returns."""
    from headrace.client import display

    if reveal:
        return display.reveal(open_catalog(env_name).cluster, stream, command, reason)
    return display.Display(stream)
