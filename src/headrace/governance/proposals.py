"""Both are in `actions`."""

from headrace.governance.actions import init, propose

__all__ = ["init", "propose"]
