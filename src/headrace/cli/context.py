"""The workspace and environment that a command runs in. Imports wait until a command needs them."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from headrace.client.audit_log import AuditLog
    from headrace.client.catalog import Catalog
    from headrace.client.display import Display
    from headrace.client.workspace import Workspace
    from headrace.contracts.stream import Stream


def open_workspace(*names: str) -> "Workspace":
    """Raises ConfigError unless this is a workspace, and has the streams or joins that are named."""
    from headrace.client.workspace import Workspace

    workspace = Workspace(Path.cwd())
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
