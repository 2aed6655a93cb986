"""A first contract, schema and pipeline, from what a team already has."""

from headrace.ops.draft.drafting import Drafted, draft
from headrace.ops.draft.origins import from_file, from_subject, from_topic

__all__ = ["Drafted", "draft", "from_file", "from_subject", "from_topic"]
