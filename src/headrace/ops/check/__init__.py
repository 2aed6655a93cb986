"""`headrace check`: lints a workspace, runs its fixtures, and rates its changes against a base.

`runner` calls `lint`, `fixtures`, `comparison` and, given an environment, `live`. They read files through
`workspace`, and `report` holds the result and its formats.
"""

from headrace.ops.check.report import CheckReport
from headrace.ops.check.runner import check

__all__ = ["CheckReport", "check"]
