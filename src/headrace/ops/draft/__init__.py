"""A first contract, schema and pipeline, from what a team already has."""

from headrace.ops.draft.drafting import DraftResult, draft
from headrace.ops.draft.sources import from_file, from_subject, from_topic

__all__ = ["DraftResult", "draft", "from_file", "from_subject", "from_topic"]
