"""The status of all that a workspace runs."""

from collections.abc import Sequence
from typing import Any

from headrace.catalog.catalog import Catalog
from headrace.connectors.runtime.handle import connector_statuses
from headrace.contracts.workspace import Workspace
from headrace.ops.status.streams import join_status, status

Overview = dict[str, dict[str, dict[str, Any]]]


def overview(workspace: Workspace, catalog: Catalog, names: Sequence[str] = ()) -> Overview:
    """With `names`, only those streams and joins, and the connectors of those streams."""
    streams = [name for name in workspace.names() if not names or name in names]
    joins = [name for name in workspace.join_names() if not names or name in names]
    connectors = connector_statuses(workspace, catalog).items()
    return {
        "streams": {name: status(catalog, name) for name in streams},
        "connectors": {name: one for name, one in connectors if not names or one.get("stream") in streams},
        "joins": {name: join_status(catalog, name) for name in joins},
    }
