"""Writes a batch of JSON records as Avro with the kernel in `avro.json_walk`, and reads that back."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from itertools import chain
from typing import Any, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.core.kernels import Bytes, Int64s, Table
from headrace.schemas.avro import json_walk as w
from headrace.schemas.avro.columnar import ColumnarReader
from headrace.schemas.avro.json_steps import JsonStepTable, with_nulls
from headrace.schemas.envelope import PackedValues, Positions
from headrace.schemas.format import DecodedGroup, DecodeFindings, GroupDecoder, JsonOptions
from headrace.schemas.forms import UnknownForms, unknown_forms
from headrace.schemas.json import tokens as t
from headrace.schemas.json.records import MISSING, ConversionNotes, JsonConverter, hides_keys, unknown_paths
from headrace.schemas.model.columns import BINARY, Array
from headrace.schemas.model.json_data import as_kept, cut_times, from_json, to_json
from headrace.schemas.model.types import MAX_DEPTH, Type, unrolled

#: The most tokens in a record, and the most frames. It bounds the kernel's memory.
_ROOM = 2**17


class Transcoded:
    """The kernel's output. A *job* is the index of a record among those that it was given."""

    def __init__(self, rows: Bytes, sizes: Table) -> None:
        self.rows = [row[:size] for row, size in zip(rows, sizes[:, -1].tolist(), strict=True)]
        self.sizes, self.taken = sizes, np.diff(sizes[w.AVRO]) > 0
        #: With padding after it.
        self.avro: Bytes = rows[w.AVRO]
        self._places, self._added = np.zeros(0, np.int64), np.zeros(1, np.int64)

    def insert(self, places: Int64s, pieces: list[bytes]) -> None:
        """Puts each piece in the place of the byte that ends there."""
        ends = np.concatenate([[0], (places[:, None] - (1, 0)).ravel(), self.sizes[w.AVRO, -1:]])
        parts = listed(split(self.avro, ends))
        parts[1::2], self._places = pieces, places
        self._added = np.cumsum([0, *(len(one) - 1 for one in pieces)])
        self.avro = np.frombuffer(b"".join([*parts, bytes(t.PADDING)]), np.uint8)

    def moved(self, ends: Int64s) -> Int64s:
        return np.asarray(ends + self._added[self._places.searchsorted(ends, "right")])

    def jobs_at(self, ends: Int64s) -> Int64s:
        return np.asarray(self.sizes[w.AVRO].searchsorted(ends) - 1)

    def each_once(self, row: int, jobs: Positions, convert: Callable[[bytes], Any]) -> list[Any]:
        """Converts each distinct text of theirs once: unknown keys often have few values."""
        texts = split(self.rows[row], self.sizes[row]).take(jobs).dictionary_encode()
        found = np.fromiter(map(convert, listed(texts.dictionary)), object)
        return list(found[texts.indices.to_numpy()].tolist())

    def table(self, row: int, width: int) -> Table:
        return np.frombuffer(self.rows[row].data, np.int64).reshape(-1, width).T


def transcoded(
    kernel: Callable[..., None], table: JsonStepTable, values: PackedValues, spans: Table, own: Any, most: int
) -> Transcoded:
    """Runs `json_walk.transcode`, or a kernel that takes the same but for its `own` argument."""
    longest, room = (lengths := spans[:, 1] - spans[:, 0]).max(), lengths.sum() + t.PADDING
    text = np.frombuffer(table.text + bytes(2 * longest + 2 * t.PADDING), np.uint8)
    tokens = np.empty((min(longest + 1, most), t.TOKEN_SIZE), np.int64)
    stack = np.empty((min(longest + MAX_DEPTH * len(table.nodes), most), w.FRAME_SIZE), np.int64)
    given, sizes = (text, *table.arrays, tokens, stack), np.zeros((w.ROWS, len(spans) + 1), np.int64)
    while True:
        output = np.empty((w.ROWS, room + t.PADDING), np.uint8), np.zeros(w.ROWS, np.int64)
        kernel(values.data, spans, given, len(table.text), own, output, sizes)
        if output[1].max() <= room:
            return Transcoded(output[0], sizes)
        room = output[1].max()


class JsonTranscoder(GroupDecoder):
    """Takes the valid records that it can, or if `lenient` the invalid. It has no finding about any other."""

    def __init__(self, reader: Type, prefix: bytes, options: JsonOptions, lenient: bool = False) -> None:
        self._root, self._prefix, self._options, self._lenient = reader, prefix, options, lenient
        self._converter = JsonConverter(reader, options)
        self._value = cache(self._value_converter)
        # A path beneath such a recursion depends on the way there, and a record of no bytes has no place.
        self._only_top_keys = any(
            hides_keys(node, options.personal) or _is_empty(node) for node in reader.walk()
        )

    def decode(
        self, batch: Sequence[bytes], positions: Positions, findings: DecodeFindings
    ) -> list[DecodedGroup]:
        out = self._transcode(PackedValues.of(batch), positions)
        notes = self._convert_noted(out)
        if self._only_top_keys:
            _, levels, _, _, ends = out.table(w.OWNERS, 5)
            out.taken[out.jobs_at(ends[levels > 1])] = False
        values = listed(split(out.avro, ends := out.moved(out.sizes[w.AVRO])))
        packed = PackedValues(values)
        packed.data, packed.offsets = out.avro, ends
        jobs, stored = self._columnar.read(packed, np.flatnonzero(out.taken))
        group, keep = DecodedGroup(positions[jobs], self._root, stored), self._options.keep_unknown
        noted = list(zip(group.positions.tolist(), jobs.tolist(), strict=True)) if notes else []
        if self._lenient:
            findings.violations.update({at: list(notes[job].violations.values()) for at, job in noted})
        else:
            written = values if len(jobs) == len(values) else map(values.__getitem__, jobs.tolist())
            findings.encoded.update(zip(group.positions.tolist(), written, strict=True))
        if len(more := jobs[np.diff(out.sizes[w.KEYS])[jobs] > 0]):
            at = positions[more].tolist()
            findings.unknown.update(zip(at, out.each_once(w.KEYS, more, self._paths), strict=True))
            if keep and not self._lenient:
                findings.kept.update(zip(at, out.each_once(w.KEPT, more, _header), strict=True))
                group = group._replace(unknown=self._forms(out, jobs))
        for position, job in noted if keep and not self._lenient else ():
            if cut := job in notes and notes[job].cut:
                kept = findings.kept.get(position)
                findings.cut[position] = cut
                findings.kept[position] = to_json(
                    cut_times(cut) | from_json(kept) if kept else cut_times(cut)
                )
        return [group] if len(jobs) else []

    def fits(self, batch: Sequence[bytes], positions: Positions) -> NDArray[np.bool_]:
        """If `lenient`, rules out those that lack a field or an enum's symbol. It knows of no other."""
        found = np.ones(len(positions), bool)
        if self._lenient and len(positions):
            out = self._transcode(PackedValues.of(batch), positions)
            reasons, steps, places = out.table(w.NOTES, 3)
            is_enum = np.array([node.present.kind == "enum" for node in self._table.nodes])
            found[out.jobs_at(places[(reasons == w.MISSING) | is_enum[steps]])] = False
        return found

    def _transcode(self, values: PackedValues, positions: Positions) -> Transcoded:
        spans = values.offsets[positions[:, None] + (0, 1)]
        return transcoded(w.transcode, self._table, values, spans, self._lenient, _ROOM)

    @cached_property
    def _table(self) -> JsonStepTable:
        return JsonStepTable(self._root, self._prefix, self._converter, self._lenient)

    @cached_property
    def _columnar(self) -> ColumnarReader:
        written = with_nulls(self._root) if self._lenient else self._root
        return ColumnarReader(written, written, len(self._prefix))

    def _convert_noted(self, out: Transcoded) -> dict[int, ConversionNotes]:
        """Inserts the deferred values. Gives up the records that they make unfit for this mode.

        Parsed JSON can take thirty times its text, so only one record's values are held at a time.
        """
        (reasons, steps, places), nodes = out.table(w.NOTES, 3), self._table.nodes
        notes, pieces = dict[int, ConversionNotes](), []
        text, ends, tried = out.rows[w.NOTED].tobytes(), out.sizes[w.NOTED].tolist(), dict[Any, Any]()
        for job, reason, step in zip(
            *(one.tolist() for one in (out.jobs_at(places), reasons, steps)), strict=True
        ):
            if job not in notes:
                tried.clear()
                values = iter(from_json(_array(text[ends[job] : ends[job + 1]])))
                notes[job] = ConversionNotes(tried)
            if reason == w.CUT:
                notes[job].cut.append((nodes[step].path, next(values)))
                continue
            convert, encode = self._value(step)
            if reason == w.MISSING:
                notes[job].add("required", nodes[step].path, MISSING)
            value = None if reason == w.MISSING else convert(next(values), notes[job])
            pieces.append(encode(value) if self._lenient or value is not None else b"")
        if pieces:
            out.insert(places[reasons != w.CUT], pieces)
        invalid = np.zeros_like(out.taken)
        invalid[[job for job, found in notes.items() if found.violations]] = True
        out.taken &= invalid == self._lenient
        out.taken[[job for job, found in notes.items() if found.unknown]] = False
        return notes

    def _value_converter(self, step: int) -> tuple[Callable[..., Any], Callable[[Any], bytes]]:
        return self._converter.compile(node := self._table.nodes[step]), self._table.encoder(node)

    def _paths(self, text: bytes) -> tuple[str, ...]:
        parts = from_json(_array(text))
        records = (unrolled(self._table.nodes[int(step)]) for step in parts[::2])
        return unknown_paths(zip(records, parts[1::2], strict=True), self._options.personal)

    def _forms(self, out: Transcoded, jobs: Positions) -> UnknownForms:
        """Made once for each distinct pair of a step and its keys' text."""
        table, rows, nodes = out.table(w.OWNERS, 5), np.full(len(out.taken), -1), self._table.nodes
        rows[jobs] = np.arange(len(jobs))
        table = table[:, np.argsort(table[2], kind="stable")]
        steps, levels, begins, stops, ends = table[:, rows[out.jobs_at(table[-1])] >= 0]
        spans = split(out.rows[w.KEPT], np.column_stack([begins, stops - 1]).ravel())
        texts = spans.take(np.arange(0, len(spans), 2)).dictionary_encode()
        keys = listed(texts.dictionary)
        pairs = pa.array(texts.indices.to_numpy().astype(np.int64) * len(nodes) + steps).dictionary_encode()
        distinct = (divmod(pair, len(nodes)) for pair in listed(pairs.dictionary))
        pieces = [
            unknown_forms(unrolled(nodes[step]), as_kept(b"{%b}" % keys[text])) for text, step in distinct
        ]
        flat, offsets = list(chain.from_iterable(pieces)), np.cumsum([0, *map(len, pieces)]) // 2
        lists = pa.LargeListArray.from_arrays(offsets, np.arange(offsets[-1])).take(pairs.indices)
        chosen, owner = lists.flatten().to_numpy(), lists.value_parent_indices().to_numpy()
        held = out.jobs_at(ends)
        tails = out.moved(out.sizes[w.AVRO, held + 1]) - out.moved(ends)
        places, forms = np.array(flat[::2])[chosen], np.array(flat[1::2], object)[chosen].tolist()
        return UnknownForms(rows[held][owner], tails[owner], levels[owner], places, forms)


def _header(text: bytes) -> bytes:
    return to_json(as_kept(text[:-1]))


def _is_empty(node: Type) -> bool:
    """Whether it is a record that takes no bytes, and holds no other."""
    return node.kind == "record" and all(
        one.kind == "null" or (one.kind == "fixed" and not one.size) for one in node.children
    )


def split(data: Bytes, ends: Int64s) -> Array:
    return pa.Array.from_buffers(BINARY, len(ends) - 1, [None, pa.py_buffer(ends), pa.py_buffer(data)])


def listed(array: Array) -> list[Any]:
    return cast(list[Any], array.to_numpy(zero_copy_only=False).tolist())


def _array(parts: bytes) -> bytes:
    return b"[%b]" % parts[:-1]
