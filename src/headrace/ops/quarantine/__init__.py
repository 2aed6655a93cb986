"""Looking into a stream's quarantine, and emptying it."""

from headrace.catalog.quarantine_depth import QuarantineDepth, quarantine_depth
from headrace.ops.quarantine.reader import Quarantine

__all__ = ["Quarantine", "QuarantineDepth", "quarantine_depth"]
