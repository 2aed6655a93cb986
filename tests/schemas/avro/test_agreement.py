"""The kernels against the reference decoder, and both against fastavro, on generated input."""

import io
from collections import Counter

import fastavro
import pytest
from polars.testing import assert_frame_equal
from xxhash import xxh3_64_intdigest

from headrace.schemas.avro.encoding import encoder
from headrace.schemas.envelope import frame
from headrace.schemas.forms import FormOptions, form
from headrace.schemas.model.columns import build, values_of
from headrace.schemas.model.types import overlaps
from headrace.schemas.stored import ValueRecords
from tests.schemas.avro.reference import ReferenceReader, in_place_of_the_kernel
from tests.schemas.generated import Generator
from tests.schemas.wire import WRITER_ID, decoder, from_avro, parse

pytestmark = pytest.mark.slow

SEEDS = range(250)


def decoded(by, payloads):
    return by.decode([frame(WRITER_ID, each) for each in payloads], [None] * len(payloads))


def mixed(make, writer, count):
    payloads = [make.bytes_of(writer) for _ in range(count)]
    return [make.damaged(each) if make.random() < 0.5 else each for each in payloads]


@pytest.mark.parametrize("evolve", [False, True], ids=["same schema", "later schema"])
def test_the_kernel_and_the_reference_decoder_agree_on_valid_and_damaged_records(evolve, capfd):
    counts = Counter()
    for seed in SEEDS:
        make = Generator(seed)
        make.exotic = seed % 2 == 0
        writer = make.record()
        reader = make.evolved(writer) if evolve else writer
        payloads, by = mixed(make, writer, 100), decoder(reader, writer, rewrites=True)
        asked, ignore = ([at for at in sorted(parse(reader).paths) if make.random() < 0.2] for _ in range(2))
        with in_place_of_the_kernel():
            expected = decoded(decoder(reader, writer, rewrites=True), payloads)

        # An earlier batch teaches the decoder what to take out in its one pass, and how much room that needs.
        for some in payloads[: make.choice([1, 30])], payloads:
            got = decoded(by, some)
            projected, prints = got.columns(asked), got.fingerprints(ignore)

        assert projected.columns == [one for one in expected.frame.columns if overlaps(one, asked)], seed
        assert_frame_equal(projected, expected.columns(asked), check_exact=True)
        assert prints.tolist() == expected.fingerprints(ignore).tolist(), seed
        for findings in "violations", "unknown", "encoded", "kept", "marks", "defaulted":
            assert getattr(got, findings) == getattr(expected, findings), seed
        assert got.rows.tolist() == [at for at in range(100) if at not in got.violations], seed
        assert got.frame.schema == parse(reader).columns, seed
        assert_frame_equal(got.frame, expected.frame, check_exact=True)
        assert got.fingerprints().tolist() == expected.fingerprints().tolist(), seed
        for part in got.parts:
            part.records.validate(full=True)
            counts["taken"] += 0 if isinstance(part.stored, ValueRecords) else len(part.positions)
        counts.update(decoded=len(got.rows), refused=len(got.violations))
    assert counts["taken"] > 0.9 * counts["decoded"] > 9_000
    assert counts["refused"] > 5_000
    assert capfd.readouterr().err == ""


def test_columns_give_back_their_values_and_are_written_as_those_would_be():
    for seed in SEEDS:
        make = Generator(seed)
        make.exotic = seed % 2 == 0
        writer = make.record()
        codec, payloads = parse(writer).codec(), [make.bytes_of(writer) for _ in range(20)]
        for part in from_avro(writer, payloads).parts:
            values = [codec.read(payloads[at]) for at in part.positions][1:]
            written = [b"id" + codec.write(value) for value in values]

            for column in part.records[1:], build(part.type, values):
                assert repr(values_of(part.type, column)) == repr(values), seed
                assert codec.write_columns(b"id", column, part.type) == written, seed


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


def test_digests_made_by_the_kernel_are_those_of_the_form_of_each_value():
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
