"""The Avro format. Only `schemas.supported` imports it.

format      `AvroFormat`, and Avro's rules of compatibility
parsing     a schema's JSON to the type model
derived     masked and pair schemas
codec       `AvroCodec`, which joins the rest
columnar    decodes a batch: makes the kernel's table from two schemas, and Arrow columns of its output
walk        the kernel, which checks and reads records by that table
reference   decodes one record, and says what is wrong with a bad one
encoding    values and columns to Avro bytes
"""
