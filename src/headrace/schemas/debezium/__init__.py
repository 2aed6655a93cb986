"""Debezium's change events, in any format, as rows of their table. Start at `decoder.ChangeDecoder`.

`rows` has the row's schema, `logical` and `columns` its types and values, `records` a decoded batch with each
event's kind and position, and `rewriting` the way back to an event.
"""
