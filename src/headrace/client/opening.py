"""Finding a stream from an application."""

import os
from pathlib import Path

from headrace.client.catalog import Catalog
from headrace.client.workspace import Workspace
from headrace.cluster import Cluster
from headrace.contracts.stream import Stream
from headrace.settings import load_environment


def open_stream(
    name: str, workspace: str | Path, env: str | None, version: int | None = None
) -> tuple[Stream, Catalog]:
    """With no environment named, it takes the one that a command would."""
    root = Path(workspace).resolve()
    stream = Workspace(root).stream(name).at(version)
    return stream, Catalog(Cluster(load_environment(root, env or os.environ.get("HEADRACE_ENV") or "local")))
