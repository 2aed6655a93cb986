"""Public API: the recent records near a position."""

from headrace.ops.records.validated import nearby

__all__ = ["nearby"]
