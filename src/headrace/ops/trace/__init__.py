"""What became of a key's records."""

from headrace.ops.trace.fates import trace

__all__ = ["trace"]
