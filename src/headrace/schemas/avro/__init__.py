"""The Avro format. Only `schemas.supported` imports it.

format         `AvroFormat`, and Avro's rules of compatibility
parsing        a schema's JSON to the type model
derived        masked and pair schemas
codec          `AvroCodec`, which joins the rest
columnar       decodes a batch: runs the kernel, and gives columns, digests and errors
steps          makes the kernel's table from two schemas
walk           the kernel, which checks and reads records by that table
primitives     its subroutines for single values
faults         what it can find wrong, and the messages
column_writer  its subroutines that fill columns
column_tree    lays out the columns for it, and makes Arrow arrays of them
values         reads a record that the kernel has checked, as a Python value
encoding       values and columns to Avro bytes
from_json      writes a batch of JSON as Avro: runs the kernel, and completes and decodes its output
json_steps     makes that kernel's tables from a schema
json_walk      the kernel, which writes JSON as Avro by those tables
"""
