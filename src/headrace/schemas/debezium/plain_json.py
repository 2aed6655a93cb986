"""Plain JSON events: takes off the `schema` and `payload` wrapper, and tells each record's form."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, repeat
from operator import attrgetter, getitem
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.schemas.debezium.rows import Form, form_of
from headrace.schemas.envelope import Positions
from headrace.schemas.reader_types import key_shapes

Texts = NDArray[np.object_]
#: How Connect's converter begins an event. Such a record needs no parsing to tell its form.
_ENVELOPE = (b'{"before":null,"after":', b'{"before":{')
_PAYLOAD, _BOM = b',"payload":', b"\xef\xbb\xbf"
#: So many inline schemas of a batch are found by their bytes. Records with any other are parsed.
_MOST_SCHEMAS = 16


class _Wrapper(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    schema: msgspec.Raw
    payload: msgspec.Raw


_unwrapped = msgspec.json.Decoder(_Wrapper).decode


def json_groups(texts: Texts, positions: Positions) -> Iterator[tuple[Form | None, bytes, Positions]]:
    """Groups by form and inline schema, and puts each payload in its wrapper's place. None is no object."""
    schemas = defaultdict[bytes, int](count().__next__)
    described, codes = np.full(len(texts), schemas[b"null"]), np.zeros(len(texts), np.intp)
    for schema, start, own in _usual_wrappers(texts, positions):
        texts[own], described[own] = list(map(getitem, texts[own], repeat(slice(start, -1)))), schemas[schema]
    forms: list[Form | None] = ["envelope"]
    unsure = positions
    for may_be_wrapped in (True, False):
        unsure = unsure[~_marked(bytes.startswith, texts[unsure], _ENVELOPE)]
        shapes, found = key_shapes(texts[unsure])
        codes[unsure] = len(forms) + found
        forms += [None if one is None else form_of(one) for one in shapes]
        is_wrapper = np.array([set(one or ()) == {"schema", "payload"} for one in shapes], bool)[found]
        if len(unsure := unsure[is_wrapper & may_be_wrapped & (described[unsure] == 0)]):
            halves = list(map(_unwrapped, map(bytes.removeprefix, texts[unsure], repeat(_BOM))))
            texts[unsure], codes[unsure] = list(map(bytes, map(attrgetter("payload"), halves))), 0
            described[unsure] = list(map(schemas.__getitem__, map(bytes, map(attrgetter("schema"), halves))))
    groups = (described * len(forms) + np.array(list(map(forms.index, forms)))[codes])[positions]
    order, inline = np.argsort(groups, kind="stable"), list(schemas)
    for rows in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
        index, form = divmod(groups.item(rows[0]), len(forms))
        yield forms[form], inline[index], positions[rows]


def _usual_wrappers(texts: Texts, positions: Positions) -> Iterator[tuple[bytes, int, Positions]]:
    """An inline schema, where the payload starts, and the records that begin with just those bytes."""
    rest = positions[_marked(bytes.startswith, texts[positions], b'{"schema":{')]
    rest = rest[_marked(bytes.endswith, texts[rest], b"}")]
    for _ in range(_MOST_SCHEMAS):
        if not len(rest):
            return
        head = b"".join(texts[rest[0]].partition(_PAYLOAD)[:2])
        alike = _marked(bytes.startswith, texts[rest], head)
        with suppress(ValueError, RecursionError):
            yield bytes(_unwrapped(head + b"null}").schema), len(head), rest[alike]
        rest = rest[~alike]


def _marked(test: Any, texts: Texts, part: bytes | tuple[bytes, ...]) -> NDArray[np.bool_]:
    return np.fromiter(map(test, texts, repeat(part)), bool, len(texts))
