"""Finds imports, fields and protovalidate's options in `.proto` text, which need not be valid."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

#: The files of protovalidate and of protoc-gen-validate, with the package of their options.
VALIDATION_FILES = {"buf/validate/validate.proto": "buf.validate", "validate/validate.proto": "validate"}
_COMMENT_OR_STRING = re.compile(r"""//.*|/\*(?s:.*?)(?:\*/|\Z)|(["'])(?:\\.|(?!\1).)*+\1?""")
_IMPORT = re.compile(r"""\bimport\s*+(?:public|weak|option)?\s*+["']( *+)["']\s*+;""")


def _blank(text: str) -> str:
    return "\n".join(" " * len(line) for line in text.split("\n"))


@lru_cache(maxsize=16)
def code_of(text: str) -> str:
    """The text with spaces in place of comments and of the contents of strings."""
    return _COMMENT_OR_STRING.sub(
        lambda one: f"{one[1]}{_blank(one[0][2:])}{one[1]}"[: len(one[0])] if one[1] else _blank(one[0]), text
    )


def line_at(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def imports_in(text: str) -> dict[str, tuple[int, int]]:
    """The name of each imported file, and the span of its statement."""
    return {text[slice(*found.span(1))]: found.span() for found in _IMPORT.finditer(code_of(text))}


def options_in(code: str, package: str) -> Iterator[tuple[int, int]]:
    """The span of each option of that package, from its name to the end of its value."""
    name, marks, end = re.compile(rf"\(\s*\.?{re.escape(package)}\.\w+\s*\)"), re.compile(r"[][{}<>,;]|\Z"), 0
    while found := name.search(code, end):
        depth = 0
        for mark in marks.finditer(code, found.end()):
            end = mark.start()
            if not depth and mark[0] in ",;]":
                break
            depth += (mark[0] in "[{<") - (mark[0] in "]}>")
        yield found.start(), end


def without_validation(text: str, file: str) -> str:
    """The text without its import of one of `VALIDATION_FILES`, and that file's options. Lines stay."""
    code, kept = code_of(text), list(text)
    marked = list(code)
    for start, end in options_in(code, VALIDATION_FILES[file]):
        marked[start:end] = "\0" * (end - start)
    # A statement, a whole list, the options that start a list, and any other in a list.
    unused = r"\boption\s*+\0++;|\[\s*+\0++(?:,\s*+\0++)*+\]|,\s*+\0++|(?<!\0)\0++,(?:\s*+\0++,)*+"
    for start, end in [imports_in(text)[file], *(one.span() for one in re.finditer(unused, "".join(marked)))]:
        kept[start:end] = ("\n" if each == "\n" else "" for each in text[start:end])
    return "".join(kept)


def validation_options(text: str) -> Iterator[tuple[int, str]]:
    """The line and name of each option of `VALIDATION_FILES`."""
    code = code_of(text)
    for package in VALIDATION_FILES.values():
        for start, end in options_in(code, package):
            yield line_at(code, start), "".join(code[start:end].partition("=")[0].split())


def line_in(text: str, message: str, field: Any) -> int:
    """Of a message, such as `Order.Line`, or of one of its fields, given as a descriptor."""
    code, at = code_of(text), 0
    patterns = [rf"\bmessage\s+{name}\b" for name in message.split(".")]
    for pattern in [*patterns, rf"\b{field.name}\s*=\s*{field.number}\b"] if field else patterns:
        at = found.end() if (found := re.compile(pattern).search(code, at)) else at
    return line_at(text, at)


def line_of(text: str, path: str) -> int:
    """Follows the path from message to message, as far as this file declares them."""
    code, start, at = code_of(text), 0, 0
    for name in re.findall(r"\w+", path):
        declaration = re.compile(rf"\b(\w++)[\s>]++{name}\s*=\s*\d")
        if not (found := declaration.search(code, start) or (not at and declaration.search(code))):
            break
        at = found.end()
        message = re.search(rf"\bmessage\s+{found[1]}\b", code)
        start = message.end() if message else len(code)
    return line_at(text, at)
