"""Public API: a stream's health."""

from headrace.catalog.health import Health, read_health

__all__ = ["Health", "read_health"]
