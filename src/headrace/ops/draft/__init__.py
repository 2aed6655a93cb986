"""`contract draft`: a first contract, schema and pipeline, from what a team already has.

`sources` reads a file, subject or topic; `csv_inference` and `json_inference` find a schema where there is
none; `profile` chooses the keys from a sample, with the guesses in `heuristics`; `drafting` writes the files.
"""

from headrace.ops.draft.drafting import DraftResult, draft
from headrace.ops.draft.sources import from_file, from_subject, from_topic

__all__ = ["DraftResult", "draft", "from_file", "from_subject", "from_topic"]
