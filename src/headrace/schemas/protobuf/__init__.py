"""The Protobuf format. Only `schemas.supported` imports it.

format         `ProtobufFormat`
source         finds imports, fields and protovalidate's options in `.proto` text
imports        the files that a schema needs: the workspace's, the registry's and the bundled ones
compiler       runs the Protobuf compiler on those files, and gives descriptors
parsing        a descriptor to the type model
printer        a descriptor as `.proto` text
declaration    the type model as `.proto` text
derived        masked and pair schemas
compatibility  the rules of compatibility
indexes        which message a record is
codec          `ProtobufCodec`, which reads and writes records by way of Avro rows
rows           runs the kernels
steps          makes their table from two messages
to_rows        the kernel that checks records, and writes them as Avro rows
from_rows      the kernel that writes Avro rows as records
wire, scalars  their subroutines
from_json      JSON input
messages       the `protobuf` library's messages as dicts
repair         keeps in a repaired record what no column holds
"""
