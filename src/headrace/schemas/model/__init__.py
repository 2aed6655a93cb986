"""The type model that every format parses into, and all that can be done with it in any format.

types       `Type` and `Field`, field paths, and checks of single values
violations  why a record is rejected
resolution  reading a writer's values as a reader's
columns     decoded values as Arrow and Polars columns
serializer  each row of some columns as bytes, by a kernel
form_writer the canonical form, as a format's kernel writes it
keys        column values as the text of a key
json_data   JSON as data: parsing, and the header that holds unknown fields
"""
