"""Random schemas, later versions of them, records and damage, all from one seed."""

import copy
import itertools
import random
import struct
import uuid

from tests.schemas.wire import DATE, MICROS, MILLIS, UUID, array, decimal, logical, long, mapping, sized

PLAIN = ["boolean", "int", "long", "float", "double", "string", "bytes"]
TIMES = ["time-millis", "time-micros", "local-timestamp-millis", "timestamp-nanos"]
LOGICAL = [UUID, DATE, MILLIS, MICROS, decimal(4, 2), decimal(38, 9), *map(logical, TIMES)]
PROMOTED = {"int": ["long", "float", MILLIS], "long": ["float", "double"], "float": ["double"]}
PROMOTED |= {"string": ["bytes", UUID], "bytes": ["string"]}
RESCALED = {"timestamp-millis": "timestamp-nanos", "timestamp-micros": "timestamp-millis"}
RESCALED |= {"time-millis": "time-micros", "time-micros": "time-millis"}
RANGES = {
    "int": (-(2**31), 2**31 - 1),
    "long": (-(2**63), 2**63 - 1),
    "date": (-719162, 2932896),
    "time-millis": (0, 86_399_999),
    "time-micros": (0, 86_399_999_999),
    "timestamp-millis": (-62135596800000, 253402300799999),
    "local-timestamp-millis": (-62135596800000, 253402300799999),
    "timestamp-micros": (-62135596800000000, 253402300799999999),
}


class Generator(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.names = (f"n{number}" for number in itertools.count())
        #: Whether to make unions of several types, recursions, bare nulls and decimals too wide for a column.
        self.exotic = False
        self.records, self.enclosing = {}, []

    def record(self, depth=0):
        self.enclosing.append(name := next(self.names))
        fields = [{"name": next(self.names), "type": self.type(depth + 1)} for _ in range(self.randint(1, 4))]
        self.records[self.enclosing.pop()] = {"type": "record", "name": name, "fields": fields}
        return self.records[name]

    def type(self, depth):
        makers = [self.scalar] * 4
        if depth < 4:
            makers += [lambda: self.record(depth), lambda: self.optional(depth)]
            makers += [lambda: array(self.type(depth + 1)), lambda: mapping(self.type(depth + 1))]
        if self.exotic and depth < 4:
            makers += [
                lambda: ["int", "null", "string", self.record(depth)],
                lambda: self.choice([decimal(50, 3), "null", ["long", DATE, "float", "bytes"]]),
                lambda: ["null", self.choice(self.enclosing)],
                lambda: self.choice([array, mapping, lambda name: ["int", name]])(
                    self.choice(self.enclosing)
                ),
            ]
        return self.choice(makers)()

    def optional(self, depth):
        inner = self.type(depth + 1)
        return inner if inner == "null" or isinstance(inner, list) else self.sample(["null", inner], 2)

    def scalar(self):
        name = next(self.names)
        named = [
            {"type": "enum", "name": name, "symbols": [f"S{i}" for i in range(self.choice([3, 70]))]},
            {"type": "fixed", "name": name, "size": 3},
            {"type": "fixed", "name": name, "size": 16, "logicalType": "uuid"},
            {**decimal(9, 2), "type": "fixed", "name": name, "size": 5},
        ]
        return self.choice(PLAIN * 2 + LOGICAL + named)

    def evolved(self, schema):
        """A schema that can read some, most or all of this one's records."""
        if isinstance(schema, list):
            kept = [branch if isinstance(branch, str) else self.evolved(branch) for branch in schema]
            return next(b for b in kept if b != "null") if self.random() < 0.2 else kept[::-1]
        if isinstance(schema, str):
            return self.choice([schema, *PROMOTED.get(schema, [])])
        schema = copy.copy(schema)
        if unit := RESCALED.get(schema.get("logicalType")):
            return self.choice([schema, logical(unit)])
        if schema["type"] == "bytes" and self.random() < 0.5:
            return decimal(self.choice([12, 38, 40]), self.choice([1, 2, 9, 11]))
        for key in {"items", "values"} & set(schema):
            schema[key] = self.evolved(schema[key])
        if schema["type"] == "enum":
            schema |= {"symbols": schema["symbols"][:0:-1]} | self.choice([{}, {"default": "S1"}])
        if schema["type"] == "record":
            kept = [self.field(each) for each in schema["fields"] if self.random() < 0.8]
            new, value = self.choice([("int", 7), (["null", "string"], None), (array("string"), ["a"])])
            schema["fields"] = [{"name": next(self.names), "type": new, "default": value}, *kept[::-1]]
        return schema

    def field(self, field):
        renamed = {"name": next(self.names), "aliases": [field["name"]]} if self.random() < 0.2 else {}
        changed = self.evolved(field["type"])
        optional = self.random() < 0.2 and changed != "null" and not isinstance(changed, list)
        return field | renamed | {"type": ["null", changed] if optional else changed}

    def bytes_of(self, schema, depth=0):
        """A recursion is never a union's first branch, and ends within a few levels."""
        if isinstance(schema, list):
            index = self.randrange(len(schema)) if depth < 6 else 0
            return long(index) + self.bytes_of(schema[index], depth + 1)
        schema = self.records.get(schema, {"type": schema}) if isinstance(schema, str) else schema
        match schema["type"]:
            case "record":
                return b"".join(self.bytes_of(field["type"], depth + 1) for field in schema["fields"])
            case "array" | "map" if depth >= 6:
                return b"\0"
            case "array":
                return self.blocks(lambda: self.bytes_of(schema["items"], depth + 1))
            case "map":
                return self.blocks(
                    lambda: sized(b"%d" % self.randrange(60)) + self.bytes_of(schema["values"], depth + 1)
                )
            case "enum":
                return long(self.randrange(len(schema["symbols"])))
            case "int" | "long":
                return long(self.number(*RANGES.get(schema.get("logicalType"), RANGES[schema["type"]])))
            case "float" | "double":
                number = self.choice([self.uniform(-1e9, 1e9), -0.0, float("nan"), float("inf")])
                return struct.pack("<f" if schema["type"] == "float" else "<d", number)
            case "boolean" | "null":
                return self.choice([b"\0", b"\1"]) if schema["type"] == "boolean" else b""
        return self.content(schema) if schema["type"] == "fixed" else sized(self.content(schema))

    def number(self, low, high):
        edge = max(low, min(high, self.choice([-1, 1]) << self.randrange(127)))
        wide = self.randint(low, high) >> self.randrange(64)
        return self.choice([low, high, edge, self.randint(0, 99), min(high, self.randint(0, 9) * 1000), wide])

    def content(self, schema):
        if schema.get("logicalType") == "decimal":
            number = self.number(1 - 10 ** schema["precision"], 10 ** schema["precision"] - 1)
            return number.to_bytes(schema.get("size", number.bit_length() // 8 + 1), signed=True)
        if schema["type"] == "fixed":
            return self.randbytes(schema["size"])
        if schema.get("logicalType") == "uuid":
            return self.choice([str.upper, str.lower])(str(uuid.UUID(bytes=self.randbytes(16)))).encode()
        return "".join(self.choices("ab\0é€😀", k=self.choice([0, 1, 3, 40]))).encode()

    def blocks(self, item):
        out = b""
        for _ in range(self.choice([0, 1, 1, 2])):
            count = self.randint(1, 2)
            items = b"".join(item() for _ in range(count))
            out += long(count) + items if self.random() < 0.7 else long(-count) + sized(items)
        return out + b"\0"

    def damaged(self, data):
        at = self.randint(0, len(data))
        odd = self.choice([bytes([self.randrange(256)]), bytes([self.randrange(8)]), b"\x80", b"\xff" * 9])
        huge = long(self.choice([2**31, 2**40, 2**62, -(2**63), -1]))
        overlong = bytes(byte | 128 for byte in data[at : at + 1]) + b"\x80" * self.randrange(10) + b"\0"
        patch = self.choice([odd, odd, huge, overlong, b""])
        return self.choice(
            [data[:at], data + odd, data[:at] + patch + data[at:], *[data[:at] + patch + data[at + 1 :]] * 5]
        )
