"""Public API: what is applied in an environment."""

from headrace.catalog.catalog import Catalog

__all__ = ["Catalog"]
