"""Lints a workspace, and judges it against a base."""

from headrace.ops.check.report import CheckReport
from headrace.ops.check.runner import check

__all__ = ["CheckReport", "check"]
