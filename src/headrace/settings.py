"""Public API: the environments of `headrace.toml`."""

from headrace.config.settings import Environment, load_environment

__all__ = ["Environment", "load_environment"]
