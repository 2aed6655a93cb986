"""Plain JSON input: checked against the stream's schema, and written in the stream's format.

codec    `JsonDecoder`, for a batch, with a fast path for records that have no fault
records  `JsonConverter`, for one object
scalars  the JSON spellings that each scalar type accepts
"""
