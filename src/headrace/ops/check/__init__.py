"""Lints a workspace, and judges it against a base."""

from headrace.ops.check.checking import check
from headrace.ops.check.report import Report

__all__ = ["Report", "check"]
