"""The Avro format. Only `schemas.supported` imports it.

format      `AvroFormat`, and Avro's rules of compatibility
parsing     a schema's JSON to the type model
derived     masked and pair schemas
codec       `AvroCodec`, which chooses between the two decoders
reference   the strict decoder, one record at a time
columnar    the fast decoder, many records at a time
layout      finds the records that are safe to give to the fast decoder
encoding    values and columns to Avro bytes
"""
