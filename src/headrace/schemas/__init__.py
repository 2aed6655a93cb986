"""Wire formats: framing, registry access, and Avro or JSON as columns."""
