"""Goes once its callers use `Format.incompatibilities`."""

from headrace.schemas.avro.format import mismatches as mismatches
