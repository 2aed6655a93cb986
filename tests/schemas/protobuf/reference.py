"""What the codec must make of a record, by the `protobuf` library; and random schemas and records."""

import struct
from datetime import UTC, date, datetime, time, timedelta
from fractions import Fraction

import numpy as np

from headrace.schemas.format import DecodeFindings
from headrace.schemas.forms import FormOptions
from headrace.schemas.protobuf import messages
from headrace.schemas.protobuf.format import PROTOBUF
from headrace.schemas.protobuf.messages import to_dict, varint

KEYS = [
    "int32",
    "int64",
    "uint32",
    "uint64",
    "sint32",
    "sint64",
    "fixed32",
    "fixed64",
    "sfixed32",
    "sfixed64",
]
KEYS += ["bool", "string"]
SCALARS = [*KEYS, "float", "double", "bytes", "string", "Kind", "Kind"]
KNOWN = [f"google.protobuf.{name}" for name in ("Timestamp", "StringValue", "UInt64Value", "Duration")]
KNOWN += ["google.type.Date", "google.type.TimeOfDay", "confluent.type.Decimal"]
IMPORTS = ["google/protobuf/timestamp", "google/protobuf/wrappers", "google/protobuf/duration"]
IMPORTS += ["google/type/date", "google/type/timeofday", "confluent/type/decimal", "confluent/meta"]
SCALE = '(confluent.field_meta) = {params: [{key: "precision", value: "9"}, {key: "scale", value: "2"}]}'
#: What the library takes and the codec may refuse, since Java reads it otherwise or a column cannot hold it.
STRICTER = ("varint that is too long", "more than a key and a value", "decimal that", "is required", "clock")
_EDGES = [0, 1, 2, 3, 5, 127, 128, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**63 - 1, 2**63, 2**64 - 3, 2**64 - 1]
_WIRE = {1: 1, 2: 5, 6: 1, 7: 5, 9: 2, 10: 3, 11: 2, 12: 2, 15: 5, 16: 1}
_PARTS = {
    "Timestamp": [[0, 1_700_000_000, -62_135_596_800, 253_402_300_799], [0, 5000, 999_999_999, 1]],
    "Date": [[0, 1, 1900, 2000, 2024, 9999], range(1, 13), [0, 1, 15, 28, 28, 28, 29, 31]],
    "TimeOfDay": [range(24), range(60), range(60), [0, 1, 10**9 - 1]],
}


def proto(body, syntax="proto3"):
    head = 'edition = "2023";' if syntax == "2023" else f'syntax = "{syntax}";'
    return PROTOBUF.parse("\n".join([head, *(f'import "{name}.proto";' for name in IMPORTS), body]))


def field(number, value, wire=None):
    """A field's bytes: a varint for a number, and sized for bytes unless `wire` says otherwise."""
    if isinstance(value, int):
        return varint(number << 3) + varint(value % 2**64)
    if wire == 3:
        return varint(number << 3 | 3) + value + varint(number << 3 | 4)
    return varint(number << 3 | (wire or 2)) + (b"" if wire else varint(len(value))) + value


def random_schema(random):
    syntax, names = random.choice(["proto2", "proto3", "2023"]), ["A", "B", "C"]
    closed = "option features.enum_type = CLOSED;" if syntax == "2023" and random.random() < 0.5 else ""
    body = f"enum Kind {{ option allow_alias = true; {closed} NONE = 0; ONE = 1; UNO = 1; LESS = -3; }}\n"
    for name in names:
        numbers = random.sample([*range(1, 20), 2047, 2048, 2**29 - 1], 9)
        lines = [
            _declaration(random, syntax, names, number, False) for number in numbers[: random.randrange(7)]
        ]
        members = [_declaration(random, syntax, names, number, True) for number in numbers[6:]]
        body += f"message {name} {{ {' '.join(lines)} oneof choice {{ {' '.join(members)} }} }}\n"
    return proto(body, syntax)


def _declaration(random, syntax, names, number, in_oneof):
    kind = random.choice(random.choice([SCALARS, SCALARS, SCALARS, KNOWN, names]))
    labels = {"proto2": ["optional"] * 4 + ["required"] * (kind not in names), "proto3": ["", "optional"]}
    label = "" if in_oneof else random.choice([*labels.get(syntax, [""]), "repeated", "map"])
    options, sometimes = [SCALE] * kind.endswith("Decimal"), random.random() < 0.4
    if label == "map":
        return f"map<{random.choice(KEYS)}, {kind}> f_{number} = {number};"
    if syntax == "proto2" and kind in names and sometimes:
        return f"{label} group G{number} = {number} {{ optional {kind} inner = 1; optional sint32 n = 2; }}"
    if sometimes and syntax == "2023" and (kind in names or kind == "string"):
        options.append(
            "features." + ("message_encoding = DELIMITED" if kind in names else "utf8_validation = NONE")
        )
    elif sometimes and label == "repeated" and syntax != "2023" and kind in KEYS[:-1]:
        options.append(f"packed = {str(syntax == 'proto2').lower()}")
    elif sometimes and syntax != "proto3" and label != "repeated" and kind in SCALARS:
        default = {"bool": "true", "string": '"é"', "bytes": '"b"', "Kind": "LESS"}.get(kind, "7")
        options.append(f"default = {default}")
    return f"{label} {kind} f_{number} = {number}" + (f" [{', '.join(options)}];" if options else ";")


def random_record(random, message, depth=0):
    """Nearly always valid, with fields that come twice, out of order, packed or not, and unknown."""
    if parts := _PARTS.get(message.name):
        return b"".join(field(at, random.choice(each)) for at, each in enumerate(parts, 1))
    if message.name == "Decimal":
        number, scale = random.choice([0, 100, -100, 12_300, -25_600, -1]), random.choice([-1, 0, 2, 2, 4])
        return field(1, number.to_bytes(random.choice([2, 20]), signed=True)) + field(3, scale)
    is_entry, pieces = message.GetOptions().map_entry, []
    for one in message.fields:
        counts = [0, 1, 1] if is_entry else [1, 2] if one.is_required else [0, 0, 1, 1, 2, 3][: 6 - depth]
        values = [_value(random, one, depth) for _ in range(random.choice(counts or [0]))]
        wire = _WIRE.get(one.type, 0)
        if one.is_repeated and wire in (0, 1, 5) and random.random() < 0.5:
            pieces.append(field(one.number, b"".join(each if wire else varint(each) for each in values)))
        else:
            pieces += [field(one.number, each, None if wire == 2 else wire) for each in values]
    while not is_entry and random.random() < 0.15:
        value, wire = random.choice([(7, 0), (b"", None), (bytes(4), 5), (field(1, field(2, 3), 3), 3)])
        pieces.append(field(random.choice([1, 2, 30, 31, 4000]), value, wire))
    random.shuffle(pieces)
    return b"".join(pieces)


def _value(random, one, depth):
    if one.message_type:
        return random_record(random, one.message_type, depth + 1)
    if wire := _WIRE.get(one.type, 0):
        if wire == 2:
            return (
                b"\xff"
                if random.random() < 0.01
                else random.choice([b"", b"a", "né€".encode(), b"long" * 40])
            )
        if one.type in (1, 2):
            return struct.pack("<d" if wire == 1 else "<f", random.choice([0.0, -0.0, 1.5, float("inf")]))
        return random.choice(_EDGES).to_bytes(8, "little")[: 8 if wire == 1 else 4]
    return random.choice([0, 1, 1, 5, 2**64 - 3] if one.enum_type else _EDGES)


def parsed(schema, data):
    return messages.parsed(schema.parsed, data)


def decoded_value(node, value):
    """From what `to_dict` gives."""
    node = node.present.target or node.present
    match value:
        case dict() if node.kind == "record":
            return {one.name: decoded_value(one.type, value[one.name]) for one in node.fields}
        case dict() if node.meaning == "date":  # It lacks a part.
            return None
        case dict():
            return {key: decoded_value(node.inner, each) for key, each in value.items()}
        case list():
            return [item for each in value if (item := decoded_value(node.inner, each)) is not None]
        case datetime():
            return (value - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(microseconds=1)
        case date():
            return (value - date(1970, 1, 1)).days
        case time():
            return (datetime.combine(date.min, value) - datetime.min) // timedelta(microseconds=1)
    return Fraction(value) * 10**node.scale if node.scale and value is not None else value


def decode(codec, values):
    """The findings, and by position each valid record's digest."""
    parts = codec.decode(values, np.arange(len(values)), findings := DecodeFindings())
    digests = (
        zip(one.positions.tolist(), one.stored.digests(FormOptions()).tolist(), strict=True) for one in parts
    )
    return findings, dict(pair for pairs in digests for pair in pairs), parts


def check_agreement(schema, codec, values):
    """Returns how many records were valid."""
    findings, digests, parts = decode(codec, values)
    assert sorted([*findings.violations, *digests]) == list(range(len(values)))
    assert codec.faults(values, np.arange(len(values))).keys() == findings.violations.keys()
    for at, [violation] in findings.violations.items():
        stricter = any(text in violation.message for text in (*STRICTER, "more digits"))
        assert stricter or violation.field.endswith("}") or parsed(schema, values[at]) is None, (
            violation,
            values[at],
        )
    for part in parts:
        own = [values[at] for at in part.positions]
        stock = [parsed(schema, value) for value in own]
        assert None not in stock, own[stock.index(None)]
        records = codec.read_all(own)
        written = codec.write_columns(b"", part.records, part.type)
        for value, message, record, stored, again in zip(
            own, stock, records, part.stored.values(), written, strict=True
        ):
            expected = _comparable(decoded_value(schema.root, to_dict(message)))
            assert _comparable(record) == _comparable(stored) == expected, value
            for copy in again, codec.write(record):
                assert _comparable(decoded_value(schema.root, codec.to_python(copy))) == expected, value
    return len(digests)


def _comparable(value):
    """NaN equals itself, and text is compared without what stands for bytes that are not UTF-8."""
    match value:
        case dict():
            return {_comparable(key): _comparable(each) for key, each in value.items()}
        case list():
            return list(map(_comparable, value))
        case float():
            return repr(value)
    return value.replace("\ufffd", "") if isinstance(value, str) else value
