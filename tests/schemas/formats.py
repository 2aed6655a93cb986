"""One record and its schemas in every format. A new format joins by adding a module to SAMPLES, with:

ORDER         a schema for RECORD, over several lines, with `customer.email` tagged `confluent:tags: [PII]`
WIDER         the same with an optional text field `coupon`
RETYPED       the same with `quantity` as text
RETYPED_RULE  the rule that a record of RETYPED breaks under ORDER, if that is not `wrong_schema`
RETYPED_CAUSE the cause of their incompatibility, if that is not `type`
serialize     (schema text, record) to unframed bytes, by the format's stock library
deserialize   the reverse
in_python     a record as the stock deserializer gives it, if that is not the record itself
"""

from datetime import UTC, datetime

from headrace.schemas.decoder import Decoder
from headrace.schemas.envelope import PREFIX_BYTES
from tests.schemas.avro import samples as avro
from tests.schemas.json_schema import samples as json_schema
from tests.schemas.protobuf import samples as protobuf

SAMPLES = {"Avro": avro, "JSON Schema": json_schema, "Protobuf": protobuf}
ORDER, WIDER, RETYPED = 1, 2, 3
RECORD = {
    "id": "é-1",
    "quantity": 2**40,
    "price": 9.5,
    "paid": True,
    "at": datetime(2024, 3, 1, 14, 30, tzinfo=UTC),
    "status": "SENT",
    "tags": ["a", "b"],
    "customer": {"email": "ann@example.com", "age": 40},
    "note": None,
}


class FormatDriver:
    def __init__(self, schema_format):
        self.format, self.samples = schema_format, SAMPLES[schema_format.name]
        texts = {ORDER: self.samples.ORDER, WIDER: self.samples.WIDER, RETYPED: self.samples.RETYPED}
        self.schemas = {schema_id: schema_format.parse(text) for schema_id, text in texts.items()}
        self.order, self.lookup = self.schemas[ORDER], self.schemas.__getitem__

    def value(self, writer=ORDER, **changes):
        schema = self.schemas[writer]
        return schema.prefix(writer) + self.samples.serialize(schema.text, RECORD | changes)

    def decode(self, values, reader=ORDER, headers=None):
        return Decoder(self.schemas[reader], reader, self.lookup).decode(values, [headers] * len(values))

    def deserialize(self, schema, value):
        imports = [schema.references] if self.samples is protobuf else []
        return self.samples.deserialize(schema.text, value[len(schema.prefix(0)) :], *imports)

    def in_python(self, record):
        return getattr(self.samples, "in_python", dict)(record)

    def read(self, value):
        writer = self.lookup(int.from_bytes(value[1:PREFIX_BYTES]))
        return self.format.codec(writer, self.order, len(writer.prefix(0))).read(value)
