"""Columns are resolved as each of their values would be, for random schemas and later versions of them."""

import numpy as np
import pytest

from headrace.pipelines.gate.batch import stored_records
from headrace.schemas.decoder import Decoder
from headrace.schemas.envelope import frame
from headrace.schemas.model.column_resolution import resolved
from headrace.schemas.model.columns import build, values_of
from headrace.schemas.model.resolution import resolver
from headrace.schemas.model.types import FieldError
from tests.schemas.generated import Generator
from tests.schemas.wire import decimal, parse, record


def pairs(seed):
    """Each is a writer, a reader that can read some of its records, and records."""
    for number in range(20 * seed, 20 * seed + 20):
        chance = Generator(number)
        chance.exotic = number % 2 == 1
        try:
            writer, reader = parse(schema := chance.record()), parse(chance.evolved(schema))
            resolver(writer.root, reader.root)
        except (ValueError, FieldError):
            continue
        yield writer, reader, [chance.bytes_of(schema) for _ in range(12)]


def outcome(convert, value):
    try:
        return repr(convert(value))
    except FieldError as error:
        return error.path, str(error)


@pytest.mark.parametrize("seed", range(10))
def test_a_column_gets_the_values_and_the_errors_that_its_rows_would(seed):
    for writer, reader, written in pairs(seed):
        records = list(map(writer.codec().read, written))
        column, errors = resolved(writer.root, reader.root, build(writer.root, records)[1:])
        found = [
            (errors[row].path, str(errors[row])) if row in errors else repr(value)
            for row, value in enumerate(values_of(reader.root, column))
        ]
        assert found == [outcome(resolver(writer.root, reader.root), one) for one in records[1:]]


@pytest.mark.parametrize("seed", range(5))
def test_the_wanted_records_of_several_writers_come_in_order_and_as_the_reader_has_them(seed):
    for writer, reader, written in pairs(seed):
        values = [frame(1 + at % 3, one) for at, one in enumerate(written)]
        decoded = Decoder(reader, 9, lambda _, writer=writer: writer).decode(values, [None] * len(values))
        positions, column = stored_records(decoded, np.arange(len(values)) % 4 > 0)
        assert positions.tolist() == [at for at in decoded.rows if at % 4]
        read = writer.format.codec(writer, reader).read
        assert repr(values_of(reader.root, column)) == repr([read(written[at]) for at in positions])


@pytest.mark.parametrize(("precision", "scale"), [(38, 10), (38, 38), (20, 3), (38, 0)])
def test_a_decimal_that_does_not_fit_its_new_scale_is_an_error_and_never_another_number(precision, scale):
    writer, reader = (parse(record(v=one)).root for one in (decimal(38, 1), decimal(precision, scale)))
    for number in 0, 120, *(sign * 7**power for power in range(45) for sign in (1, -1)):
        column, errors = resolved(writer, reader, build(writer, [{"v": number}]))
        found = (errors[0].path, str(errors[0])) if errors else repr(values_of(reader, column)[0])
        assert found == outcome(resolver(writer, reader), {"v": number})
