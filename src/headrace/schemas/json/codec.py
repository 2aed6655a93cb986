"""Decodes a batch of JSON records, and writes the valid ones in the format of the reader's schema."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.schemas.envelope import Positions
from headrace.schemas.format import DecodedGroup, DecodeFindings, GroupDecoder, JsonOptions, RecordSchema
from headrace.schemas.json.records import ConversionNotes, JsonConverter
from headrace.schemas.model.json_data import cut_times, parse_object, to_json, unknown_values
from headrace.schemas.model.types import FieldError
from headrace.schemas.model.violations import violation_of
from headrace.schemas.stored import ValueRecords


class JsonDecoder(GroupDecoder):
    def __init__(
        self, reader: RecordSchema, prefix: bytes, options: JsonOptions, first: Sequence[GroupDecoder]
    ) -> None:
        """Each of `first` takes the records that it can. The rest are converted one at a time."""
        self._root, self._codec, self._prefix, self._first = reader.root, reader.codec(), prefix, first
        self._converter, self._keep_unknown = JsonConverter(reader.root, options), options.keep_unknown

    def decode(
        self, batch: Sequence[bytes], positions: Positions, findings: DecodeFindings
    ) -> list[DecodedGroup]:
        groups = []
        for decoder in self._first:
            for group in decoder.decode(batch, positions, findings) if len(positions) else ():
                groups.append(group)
                positions = np.delete(positions, positions.searchsorted(group.positions))
        records: dict[int, Any] = {}
        for position in positions.tolist():
            try:
                records[position] = self._convert(parse_object(batch[position]), position, findings)
            except FieldError as error:
                findings.violations[position] = [violation_of("json", error)]
        if records:
            stored = ValueRecords(self._root, list(records.values()))
            groups.append(DecodedGroup(np.array(list(records), np.intp), self._root, stored))
        return groups

    def fits(self, batch: Sequence[bytes], positions: Positions) -> NDArray[np.bool_]:
        """The last of `first` rules out those that it can, with no violation to word."""
        found = self._first[-1].fits(batch, positions) if self._first else np.ones(len(positions), bool)
        found[found] = super().fits(batch, positions[found])
        return found

    def _convert(self, document: dict[str, Any], position: int, findings: DecodeFindings) -> Any:
        notes = ConversionNotes()
        record = self._converter.convert(document, notes)
        if notes.violations:
            findings.violations[position] = list(notes.violations.values())
        else:
            findings.encoded[position] = self._prefix + self._codec.write(record)
            kept = cut_times(notes.cut)
            if notes.cut:
                findings.cut[position] = notes.cut
            if notes.unknown and self._keep_unknown:
                kept |= unknown_values(self._root, self._root, record)
                findings.whole[position] = record
            if kept:
                findings.kept[position] = to_json(kept)
        if notes.unknown:
            findings.unknown[position] = tuple(dict.fromkeys(notes.unknown.values()))
        return record
