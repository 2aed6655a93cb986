"""Looking into a stream's quarantine, and emptying it."""

from headrace.ops.quarantine.access import Quarantine
from headrace.ops.quarantine.register import Depth, depth

__all__ = ["Depth", "Quarantine", "depth"]
