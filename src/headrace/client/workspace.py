"""Public API: the files of a workspace."""

from headrace.contracts.workspace import Workspace

__all__ = ["Workspace"]
