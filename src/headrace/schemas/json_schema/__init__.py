"""JSON Schema. A record passes byte for byte: jsonschema-rs judges it, and a kernel makes its columns.

format     `JSON_SCHEMA`, the `Format`
documents  a schema with its references bundled, its validator, and the graph of its subschemas
shapes     the type model of a schema
codec      `JsonSchemaCodec`, which decodes a batch
errors     verdicts, and the validator's errors as violations
rows       the kernel that writes records as Avro rows, from which columns and digests are made
values     single records, read and written in Python
writing    stored columns as JSON text
derived    the schemas that are made from a type
"""
