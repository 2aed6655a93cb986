"""`contract draft`: a first contract, schema and pipeline, from what a team already has.

`sources` reads a file or subject, and `topics` a topic; `tables` finds the row in change events;
`csv_inference` and `json_inference` find types where there is no schema; `profile` chooses the keys from a
sample, with the guesses in `heuristics`; `drafting` writes the files.
"""

from headrace.ops.draft.drafting import DraftResult, draft
from headrace.ops.draft.sources import from_file, from_subject
from headrace.ops.draft.topics import from_topic

__all__ = ["DraftResult", "draft", "from_file", "from_subject", "from_topic"]
