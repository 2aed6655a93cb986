"""Public API: the recent records near a position."""

from headrace.ops.records.queries import nearby

__all__ = ["nearby"]
