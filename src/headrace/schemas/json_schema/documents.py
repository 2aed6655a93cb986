"""A JSON Schema with all that it refers to in one document. Nothing is ever fetched."""

import json
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import Any
from urllib.parse import quote, unquote, urldefrag, urljoin

import jsonschema_rs as rs
import msgspec

from headrace.config.documents import MAX_FILE_BYTES
from headrace.core.errors import HeadraceError
from headrace.schemas.model.json_data import too_deep
from headrace.schemas.model.types import MAX_DEPTH

WORKSPACE = "file:///"
#: The drafts that are tried for a schema with no `$schema`.
_DRAFTS = {
    rs.Draft202012: "https://json-schema.org/draft/2020-12/schema",
    rs.Draft7: "http://json-schema.org/draft-07/schema#",
    rs.Draft4: "http://json-schema.org/draft-04/schema#",
}
DRAFT_7 = _DRAFTS[rs.Draft7]
REFERENCES = "$ref", "$dynamicRef", "$recursiveRef"
#: The keywords whose subschemas apply to the same value, and those whose subschemas apply to its parts.
IN_PLACE = "allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependencies", "dependentSchemas"
_OF_PROPERTIES = "properties", "patternProperties", "additionalProperties", "unevaluatedProperties"
_OF_ITEMS = "prefixItems", "items", "additionalItems", "unevaluatedItems", "contains"
_BY_NAME = "properties", "patternProperties", "dependencies", "dependentSchemas"
_MOST_SUBSCHEMAS, _MOST_FOR_A_VALUE = 50_000, 5_000
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?"
_LOCAL, _OFFSET = rf"\d{{4}}-\d\d-\d\d[Tt ]{_CLOCK}", r"([Zz]|[+-]([01]\d|2[0-3]):[0-5]\d)?"
_TIMES = {"time-local": _CLOCK, "date-time-local": _LOCAL}
#: As ISO 8601 and its libraries have it. RFC 3339 takes no sign or fraction, and no `PT1H5S`.
_DURATION = r"-?P(?=.)(nY)?(nM)?(nW)?(nD)?(T(?=.)(nH)?(nM)?(nS)?)?".replace("n", r"-?\d+(\.\d+)?")
_IS_TIME = rs.Draft202012Validator({"format": "time"}, validate_formats=True).is_valid
#: More subschemas for one value than any record's errors may be listed for.
_ENDLESS = 10**6
#: The bytes for one compiled pattern and for all, and how often a match may go back.
_PATTERN_BYTES, _ALL_PATTERN_BYTES, _BACKTRACKS = 10 * 2**20, 2**28, 10_000
encode = msgspec.json.Encoder(decimal_format="number").encode


@dataclass(eq=False)
class Subschema:
    """`true` has no keywords, and `false` an empty list of types."""

    #: In drafts 4 to 7, those beside a `$ref` are only in `written`, since they do not count.
    keywords: dict[str, Any] = field(repr=False)
    written: dict[str, Any] = field(repr=False)
    #: Where it is, if it is the root or was reached by a reference.
    uri: str = ""
    #: By keyword, and then by name or index; a keyword's single subschema is under None.
    children: dict[str, dict[Any, "Subschema"]] = field(default_factory=dict, repr=False)
    #: How many subschemas it applies to the same value, itself included.
    cost: int = 0

    @cached_property
    def required(self) -> dict[str, None]:
        given = self.keywords.get("required")
        return dict.fromkeys(map(str, given) if isinstance(given, list) else ())

    @cached_property
    def weight(self) -> int:
        """How many errors it can give for one value. One that quotes much of the schema counts as many."""
        quoted = [self.keywords.get(keyword) for keyword in ("enum", "const", "not", "pattern")]
        return 1 + len(self.required) + len(encode(quoted)) // 100

    def under(self, *keywords: str) -> list["Subschema"]:
        return [child for keyword in keywords for child in self.children.get(keyword, {}).values()]


class SchemaDocument:
    def __init__(self, text: str, others: Mapping[str, str] = {}, file: str = "schema.json") -> None:
        """`others` has what it may refer to, by path or by a reference's name. Raises ValueError."""
        self._others, self._base, self._size, self._copied = others, WORKSPACE + quote(file), 0, 0
        #: The names of those of the `others` that it holds.
        self.imports: list[str] = []
        try:
            self.contents = self._loaded(text)
            self._own_id = urljoin(self._base, _id(self.contents))
            self.draft = _draft(self.contents)
            options: Any = {"draft": self.draft, "base_uri": self._base, "retriever": self._retrieve}
            bundled = rs.bundle(self.contents, **options)
            self.contents = bundled if self.imports else self.contents
            self.text = encode(self.contents).decode()
            self._registry = rs.Registry([(self._base, self.contents)], self.draft, _refuse)
            self._reached: dict[str, Subschema] = {}
            self.root, *_ = self._subschemas = self._graph()
            self.validator()
        except rs.ValidationError as error:
            where = "".join(f"/{step}" for step in error.instance_path)
            raise ValueError(f"the schema is not valid at #{where}: {error.message[:300]}") from None
        except rs.ReferencingError as error:
            raise ValueError(f"the schema is not complete: {error.message}") from None
        except RecursionError:
            raise ValueError("the schema is nested too deeply; flatten it") from None

    def validator(self, uri: str = "", zoneless: bool = False) -> rs.JsonTextValidator:
        """Of the root, or a subschema's `uri`. With `zoneless`, a `date-time` need not have an offset."""
        times = _TIMES | ({"date-time": _LOCAL + _OFFSET} if zoneless else {})
        times |= {"duration": _DURATION} if self.draft > rs.Draft7 else {}
        patterns = {str(one.keywords.get("pattern")) for one in self._subschemas}
        patterns.update(*(one.children.get("patternProperties", ()) for one in self._subschemas))
        room = min(_PATTERN_BYTES, _ALL_PATTERN_BYTES // len(patterns))
        return rs.JsonTextValidator(
            {"$ref": uri} if uri else self.contents,
            self.draft,
            formats={"time": _is_time} | {name: _matcher(pattern) for name, pattern in times.items()},
            validate_formats=True,
            registry=self._registry,
            base_uri=None if uri else self._base,
            pattern_options=rs.FancyRegexOptions(_BACKTRACKS, room, room),
            offline=True,
        )

    @cached_property
    def most_errors(self) -> list[int]:
        """By depth, the most errors that any one value can have. The last holds for all deeper ones too.

        The validator remembers verdicts but not errors, so listing those can take exponential time.
        """
        anchors = re.findall(r'"\$(?:dynamic|recursive)Anchor":("[^"]*"|true)', self.text)
        if len(set(anchors)) < len(anchors):  # A reference may then lead elsewhere than the graph has it.
            return [_ENDLESS]
        found, above = list[int](), dict.fromkeys(self._subschemas, 0)
        ordered = sorted(above, key=lambda one: one.cost)
        while len(found) <= MAX_DEPTH and len(found) * len(ordered) < _ENDLESS:
            most: dict[Subschema, int] = {}
            for one in ordered:
                single = max(
                    map(above.__getitem__, one.under("properties", "prefixItems", "items")), default=0
                )
                parts = sum(map(above.__getitem__, one.under(*_OF_PROPERTIES[1:], *_OF_ITEMS[2:])))
                own = one.weight
                same = sum(map(most.__getitem__, one.under(*REFERENCES, *IN_PLACE)))
                most[one] = min(_ENDLESS, max(own, single + parts) + same)
            found.append(most[self.root])
            if most == above:
                return found
            above = most
        return [*found, _ENDLESS]

    @property
    def with_draft(self) -> dict[str, Any]:
        """The contents, with a `$schema`."""
        return {"$schema": _DRAFTS.get(self.draft), **self.contents}

    def _loaded(self, text: str) -> Any:
        self._size += len(text)
        if self._size > MAX_FILE_BYTES:
            raise ValueError(f"the schema is larger than {MAX_FILE_BYTES // 2**20} MiB; make it smaller")
        try:
            contents = json.loads(text, parse_float=_number, parse_constant=_number)
            encode(contents)
        except (ValueError, ArithmeticError) as error:
            raise ValueError(f"the schema is not JSON: {error}") from error
        if not isinstance(contents, dict | bool):
            raise ValueError("the schema is not a JSON object")
        if isinstance(contents, dict) and too_deep(contents):
            raise ValueError(f"the schema is nested more than {MAX_DEPTH} levels deep; flatten it")
        if isinstance(contents, bool):
            return contents
        try:
            rs.validator_cls_for(contents)
        except rs.ReferencingError:  # Another meta-schema, such as OpenAPI's, builds on one of the drafts.
            del contents["$schema"]
        return contents

    def _retrieve(self, uri: str) -> Any:
        for name in self._names(uri):
            if name in self._others:
                self.imports.append(name)
                return self._loaded(self._others[name])
        return _refuse(uri)

    def _names(self, uri: str) -> Iterator[str]:
        """As it is; as a path from the root, or from this schema's `$id`; else whichever has it as `$id`."""
        yield uri
        if uri.startswith(WORKSPACE):
            yield unquote(uri.removeprefix(WORKSPACE))
        if uri.split("/")[:3] == self._own_id.split("/")[:3]:
            relative = posixpath.relpath(uri, posixpath.dirname(self._own_id) or ".")
            yield unquote(urljoin(self._base, relative).removeprefix(WORKSPACE))
        for name in self._others:
            if uri in (urljoin(self._own_id, name), self._ids.get(name)):
                yield name

    @cached_property
    def _ids(self) -> dict[str, str]:
        found = {}
        for name in self._others:
            with suppress(ValueError, RecursionError, KeyError, HeadraceError):
                found[name] = urldefrag(_id(json.loads(self._others[name]))).url
        return found

    def _graph(self) -> list[Subschema]:
        """Every subschema that can apply, the root first."""
        work: list[tuple[Subschema, Any, int]] = []

        def looked_up(reference: str, resolver: Any) -> Any:
            """Each look-up makes a copy of its target."""
            self._copied += len(encode((found := resolver.lookup(reference)).contents))
            if self._copied > 4 * MAX_FILE_BYTES:
                raise ValueError("the targets of the schema's references overlap too much; make it smaller")
            return found

        def added(contents: Any, resolver: Any, draft: int, uri: str = "") -> Subschema:
            if len(work) >= _MOST_SUBSCHEMAS:
                raise ValueError(f"the schema holds over {_MOST_SUBSCHEMAS:,} subschemas; make it smaller")
            written = contents if isinstance(contents, dict) else {} if contents else {"type": []}
            alone = draft <= rs.Draft7 and "$ref" in written
            if not (uri or alone) and _id(written)[:1] not in ("", "#"):
                with suppress(rs.ReferencingError):  # It may be the `id` of another draft.
                    found = looked_up(_id(written), resolver)
                    resolver, draft = found.resolver, found.draft
            work.append(
                (Subschema({"$ref": written["$ref"]} if alone else written, written, uri), resolver, draft)
            )
            return work[-1][0]

        def followed(reference: str, resolver: Any) -> Subschema:
            base = resolver.base_uri
            uri = base + reference if reference.startswith("#") else urljoin(base, reference)
            if (uri := uri.removesuffix("#")) not in self._reached:
                found = looked_up(reference, resolver)
                self._reached[uri] = added(found.contents, found.resolver, found.draft, uri)
            return self._reached[uri]

        followed("#", self._registry.resolver(self._base).lookup("#").resolver)
        for one, resolver, draft in work:  # The list grows.
            for keyword, value in one.keywords.items():
                if keyword in REFERENCES and isinstance(value, str):
                    one.children[keyword] = {None: followed(value, resolver)}
                elif keyword in (*IN_PLACE, *_OF_PROPERTIES, *_OF_ITEMS, "propertyNames"):
                    named = keyword in _BY_NAME and isinstance(value, dict)
                    given = (
                        value if named else dict(enumerate(value)) if type(value) is list else {None: value}
                    )
                    schemas = {key: each for key, each in given.items() if isinstance(each, dict | bool)}
                    one.children[keyword] = {
                        key: added(each, resolver, draft) for key, each in schemas.items()
                    }
        for one, *_ in work:
            _cost(one)
        return [one for one, *_ in work]


def _cost(one: Subschema, depth: int = 0) -> int:
    """References can make it endless, or exponential."""
    if depth > MAX_DEPTH:
        raise ValueError(f"the schema's references go in a circle, or over {MAX_DEPTH} deep, for one value")
    one.cost = one.cost or 1 + sum(_cost(each, depth + 1) for each in one.under(*REFERENCES, *IN_PLACE))
    if one.cost > _MOST_FOR_A_VALUE:
        raise ValueError(f"the schema applies over {_MOST_FOR_A_VALUE:,} subschemas to one value")
    return one.cost


def _draft(contents: Any) -> int:
    """Its own, else the latest under which it is valid."""
    if isinstance(contents, dict) and "$schema" not in contents:
        fitting = (one for one, uri in _DRAFTS.items() if rs.meta.is_valid({"$schema": uri, **contents}))
        return next(fitting, rs.Draft202012)
    return int(getattr(rs, rs.validator_cls_for(contents).__name__.removesuffix("Validator")))


def _id(contents: Any) -> str:
    given = contents.get("$id", contents.get("id")) if isinstance(contents, dict) else ""
    return given if isinstance(given, str) else ""


def _number(text: str) -> Decimal:
    if not (number := Decimal(text)).is_finite() or abs(number.adjusted()) > 9_999:
        raise ValueError(f"{text[:20]} is not a number that can be used")
    return number


def _refuse(uri: str) -> Any:
    raise ValueError(
        "it is no file of the workspace and no reference in the registry, and nothing is fetched"
    )


def _is_time(text: str) -> bool:
    """With or without an offset: few writers of a time of day have one."""
    return _IS_TIME(text) or _IS_TIME(text + "Z")


def _matcher(pattern: str) -> Callable[[str], bool]:
    matches = re.compile(pattern, re.ASCII).fullmatch
    return lambda text: matches(text) is not None
