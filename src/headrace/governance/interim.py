"""Defaults for callers that do not pass `assess` or `backend` yet."""

from importlib import import_module
from typing import Any


class _Interim:
    def __call__(self, *arguments: Any) -> Any:
        return import_module("headrace.ops.risk").assess_risk(*arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module("headrace.ops.rollout").BACKEND, name)


INTERIM: Any = _Interim()
