"""Random JSON documents for a type, in every spelling that the converter knows, and some that it refuses."""

import base64
import json
import struct
import uuid
from datetime import datetime, timedelta

from headrace.schemas.model.types import NO_DEFAULT, decimal_text
from tests.schemas.generated import Generator

_UNKNOWN_KEYS = ["a", "n", "n5x", "zz", "é", "a=b", "x@example.com"]
_UNKNOWN_VALUES = ["1", "-0", "1.50", "1.5e1", "0.1", "null", '"\\u00e9"', '{"b": [1, null], "a": {}}', "[]"]
_OFFSETS = ["", "Z", "z", "+01:00", "-0530", "+23:59", "+01", " +01:00"]


class DocumentGenerator(Generator):
    #: How often a value is of another type.
    faults = 0.0

    def document(self, node, depth=0):
        space = self.choice(["", "", " ", "\r\n\t "])
        return (
            space
            + (self.choice(_UNKNOWN_VALUES) if self.random() < self.faults else self.value(node, depth))
            + space
        )

    def value(self, node, depth):
        match node.kind:
            case "recursion":
                return self.value(node.inner, depth)
            case "optional" | "union":
                branch = self.choice([one for one in node.members if depth < 6 or not one.target])
                text, name = self.value(branch, depth + 1), (branch.target or branch).name or branch.kind
                return self.members([(name, text)]) if self.random() < 0.1 and text != "null" else text
            case "record":
                needed = (
                    f
                    for f in node.fields
                    if (f.default is NO_DEFAULT and not f.type.nullable) or self.random() < 0.7
                )
                members = [
                    (self.choice([f.name, *f.aliases]), self.document(f.type, depth + 1)) for f in needed
                ]
                for _ in range(self.choice([0, 0, 0, 1, 3])):
                    members.append((self.choice(_UNKNOWN_KEYS), self.choice(_UNKNOWN_VALUES)))
                return self.members(self.sample(members, len(members)))
            case "array" | "map":
                items = [self.document(node.inner, depth + 1) for _ in range(self.randrange(3) * (depth < 6))]
                keys = self.sample(_UNKNOWN_KEYS, len(items))
                return (
                    f"[{','.join(items)}]"
                    if node.kind == "array"
                    else self.members(zip(keys, items, strict=True))
                )
            case "null" | "boolean":
                return "null" if node.kind == "null" else self.choice(["true", "false"])
            case "enum":
                return self.quoted(self.choice(node.symbols))
        return self.spelling(node)

    def spelling(self, node):
        if node.logical == "uuid":
            return self.quoted(str(uuid.UUID(bytes=self.randbytes(16))))
        if node.logical == "decimal":
            return self.numeral(decimal_text(self.number(*node.bounds), node.scale))
        if node.logical:
            return self.quoted(self.time(node)) if self.random() < 0.8 else str(self.number(*node.bounds))
        if node.kind in ("int", "long"):
            return self.numeral(str(self.number(*node.bounds)))
        if node.kind in ("float", "double"):
            return self.numeral(self.real(node.kind))
        if node.kind == "string":
            text = "".join(self.choices('ab\0\n"\\/ !é€😀\x7f', k=self.choice([0, 1, 3, 40])))
            return self.choice([self.quoted(text), self.quoted("plain" * self.randrange(5)), "-17"])
        return self.quoted(base64.b64encode(self.randbytes(node.size or self.randrange(5))).decode())

    def real(self, kind="double"):
        code = "<" + kind[0]
        [any_bits] = struct.unpack(
            code, self.randbytes(struct.calcsize(code) - 1) + bytes([self.randrange(127)])
        )
        near_a_tie = (2**53 + 1 + 2 * self.randrange(999) << self.randrange(10)) + self.randint(-1, 1)
        some = f"{self.randrange(10 ** self.randint(1, 21))}e{self.randint(-40, 16)}"
        return self.choice(["-", ""]) + self.choice(
            [repr(any_bits), repr(self.random()), str(near_a_tie), some, "0.0"]
        )

    def numeral(self, text):
        longer = text if "e" in text else text + self.choice(["E+0", "00" if "." in text else ".00"])
        return self.choice([text, text, longer, f'"{text}"'])

    def time(self, node):
        moment = datetime(1890, 1, 1) + timedelta(seconds=self.randrange(320 * 365 * 86_400))
        fraction = self.choice(["", ".5", ".120", ".123456", ".123000000", ",5", ".1234567891"])
        clock = moment.time().isoformat(self.choice(["minutes", *["seconds"] * 9]))
        clock += fraction * (len(clock) > 5) + self.choice(_OFFSETS) * (node.meaning == "timestamp")
        if node.meaning == "time":
            return clock
        return (
            f"{moment:%F}" + self.choice("TTt ") + clock
            if node.logical != "date" and self.random() < 0.9
            else f"{moment:%F}"
        )

    def members(self, pairs):
        return (
            "{"
            + ",".join(f"{self.quoted(key)}{self.choice([':', ' : '])}{text}" for key, text in pairs)
            + "}"
        )

    def quoted(self, text):
        plain = json.dumps(text, ensure_ascii=self.random() < 0.5)
        return plain.replace("S", "\\u0053").replace("-", "\\u002D") if self.random() < 0.1 else plain

    def mistyped(self, data):
        at = self.randrange(len(data))
        return (
            data[:at]
            + bytes(self.sample(b'0123456789"\\{}[],:.-+eEud \0\xff', self.randrange(3)))
            + data[at + 1 :]
        )
