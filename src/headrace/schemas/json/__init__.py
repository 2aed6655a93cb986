"""Plain JSON input: checked against the stream's schema, and written in the stream's format.

codec    `JsonDecoder`, for a batch. It converts what the format's kernel has left
records  `JsonConverter`, for one object or one value
scalars  the JSON spellings that each scalar type accepts
tokens   JSON's syntax, numbers and times, for a format's kernel
"""
