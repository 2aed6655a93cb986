"""The `headrace quarantine` commands: inspecting and emptying a stream's dead-letter queue.

`record` and `reader` read the topics. `listing` groups the open records, and `selection` filters them.
`export` shows them, `repair` finds new values for their fields, and `rewriter` writes those; `documents`
helps all three with JSON. `replay` sends them to the gate again, helped by `spool` and `later_versions`.
`commands` discards and classifies. `erase` deletes them for good.

`list` must start quickly, so `record`, `reader` and `listing` must not import Polars.
"""
