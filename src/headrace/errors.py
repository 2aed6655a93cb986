"""Public API: the errors that a program can catch."""

from headrace.core.errors import Blocked, ConfigError, HeadraceError, InvalidFiles, Refused, Unreachable

__all__ = ["Blocked", "ConfigError", "HeadraceError", "InvalidFiles", "Refused", "Unreachable"]
