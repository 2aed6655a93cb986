"""Finding a stream from an application."""

import os
from pathlib import Path

from headrace.catalog.catalog import Catalog
from headrace.config.settings import load_environment
from headrace.contracts.stream import Stream
from headrace.contracts.workspace import Workspace
from headrace.kafka.cluster import Cluster


def open_stream(
    name: str, workspace: str | Path, env: str | None, version: int | None = None
) -> tuple[Stream, Catalog]:
    """With no environment named, it takes the one that a command would."""
    root = Path(workspace).resolve()
    stream = Workspace(root).stream(name).at(version)
    return stream, Catalog(Cluster(load_environment(root, env or os.environ.get("HEADRACE_ENV") or "local")))
