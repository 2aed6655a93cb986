"""Schemas and record formats. Code outside this package sees only the type model and the `Format` interface.

model/        types, paths, columns and key text, which all formats share
format        `Format`, `Codec` and `RecordSchema`: what a format must provide
supported     finds a format by file name or registry type; the only module that imports one
envelope      the registry's framing, which is taken off before a codec sees a record
decoder       a batch of Kafka values to a `decoded` batch: columns and violations
reader_types  which of a stream's record types a record is
key_decoder   Kafka keys that have a schema
records       single records read and written again, for masking, conversion, joins and consumers
masks         a schema and its records with the personal values removed
stored        decoded records, which give columns and digests on demand
forms         the canonical bytes of a value, and their digest
fingerprints  digests that can be compared across schema versions, for dedupe
registry      the Schema Registry client; `output_subjects` mirrors a topic's subjects with it
avro/         the Avro format, whose encoding is also the other formats' row format
protobuf/     the Protobuf format
json_schema/  the JSON Schema format
json/         plain JSON input, converted to the stream's format
debezium/     change events in any format, read as rows of their table
"""
