"""The fast path against the reference decoder, and both against fastavro, on generated input."""

import io
from collections import Counter

import fastavro
import pytest
from polars.testing import assert_frame_equal
from xxhash import xxh3_64_intdigest

from headrace.schemas.avro import codec
from headrace.schemas.avro.columnar import ColumnarReader, NativeReader
from headrace.schemas.avro.encoding import encoder
from headrace.schemas.avro.reference import ReferenceReader
from headrace.schemas.forms import FormOptions, form
from tests.schemas.generated import Generator
from tests.schemas.wire import from_avro, parse

SEEDS = range(250)


@pytest.fixture
def fast(monkeypatch):
    """Counts the records that the fast path takes, and fails if the scan passes what polars-avro refuses."""
    counts, read, native = Counter(), ColumnarReader.read, NativeReader.read

    def counted(self, values):
        taken, records = read(self, values)
        counts["taken"] += len(taken)
        return taken, records

    def insisting(self, data, count):
        written = native(self, data, count)
        assert written is not None
        return written

    monkeypatch.setattr(ColumnarReader, "read", counted)
    monkeypatch.setattr(NativeReader, "read", insisting)
    return counts


def by_reference(reader, payloads, writer):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(codec, "COLUMNAR_FROM", len(payloads) + 1)
        return from_avro(reader, payloads, writer)


@pytest.mark.parametrize("evolve", [False, True], ids=["same schema", "later schema"])
def test_the_fast_and_the_reference_decoder_agree_on_valid_and_damaged_records(evolve, fast, capfd):
    decoded = refused = 0
    for seed in SEEDS:
        make = Generator(seed)
        writer = make.record()
        reader = make.evolved(writer) if evolve else writer
        payloads = [make.bytes_of(writer) for _ in range(100)]
        payloads = [make.damaged(each) if make.random() < 0.5 else each for each in payloads]

        got, expected = from_avro(reader, payloads, writer), by_reference(reader, payloads, writer)

        assert (got.violations, got.unknown) == (expected.violations, expected.unknown), seed
        assert got.rows.tolist() == [at for at in range(100) if at not in got.violations], seed
        assert got.frame.schema == parse(reader).columns, seed
        assert_frame_equal(got.frame, expected.frame, check_exact=True)
        assert got.fingerprints().tolist() == expected.fingerprints().tolist(), seed
        decoded, refused = decoded + len(got.rows), refused + len(got.violations)
    assert fast["taken"] > 0.85 * decoded > 10_000
    assert refused > 5_000
    assert capfd.readouterr().err == ""


def test_fastavro_reads_all_that_passes_and_finds_the_same_values():
    for seed in SEEDS:
        make = Generator(seed)
        make.exotic = True
        writer = make.record()
        schema = parse(writer)
        sound = [make.bytes_of(writer) for _ in range(10)]
        payloads = sound + [make.damaged(each) for each in sound * 3]
        reference, encode = ReferenceReader(schema.root), encoder(schema.root)

        rows = from_avro(writer, payloads).rows.tolist()

        assert rows[:10] == list(range(10)), seed
        for payload in (payloads[at] for at in rows):
            source, rewritten = io.BytesIO(payload), io.BytesIO(encode(reference.read(payload, 0)))
            read = [repr(fastavro.schemaless_reader(each, schema.parsed)) for each in (source, rewritten)]
            assert read[0].lower() == read[1].lower(), seed
            assert source.read() == b""


def test_digests_made_by_the_column_are_those_of_the_form_of_each_value():
    for seed in SEEDS:
        make = Generator(seed)
        make.exotic = seed % 2 == 0
        writer = make.record()
        schema, payloads = parse(writer), [make.bytes_of(writer) for _ in range(50)]
        ignore = frozenset(path for path in sorted(schema.paths) if make.random() < 0.1)
        reference = ReferenceReader(schema.root)

        forms = [form(schema.root, reference.read(each, 0), "", FormOptions(ignore)) for each in payloads]

        assert from_avro(writer, payloads).fingerprints(ignore).tolist() == [
            *map(xxh3_64_intdigest, forms)
        ], seed
