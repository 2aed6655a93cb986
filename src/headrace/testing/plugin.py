"""The pytest plugin. Every test run loads it, so it imports the rest only when its fixture is used."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from headrace.ops.bench import Bench


@pytest.fixture
def headrace_gate(request: pytest.FixtureRequest) -> Callable[..., "Bench"]:
    """`headrace_gate(stream, workspace=".")` is a gate that has seen nothing. Paths start at the rootdir."""
    from headrace.client.workspace import Workspace
    from headrace.ops.bench import Bench

    def open_gate(stream: str, workspace: str | Path = ".") -> Bench:
        return Bench(Workspace(request.config.rootpath / workspace).stream(stream))

    return open_gate
