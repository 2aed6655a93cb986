"""A repaired row must mean the same to a sink's converter."""

import pytest

from headrace.schemas.model.types import FieldError
from tests.change_events import ChangeTable, array, column, flattened
from tests.connect_converters import CONVERTERS, JSON, JSON_SCHEMA, WRAPPED_JSON
from tests.schemas.debezium.tables import PROPERTIES, TableStream


@pytest.mark.slow
@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("converter", [one for one in CONVERTERS if one is not JSON], ids=repr)
def test_a_value_that_a_sink_would_misread_is_refused(tmp_path, converter, is_flat):
    columns = [
        *(column("id", "int32"), column("name", "string"), column("count", "int32", optional=True)),
        *(column("tier", "int16", optional=True, default=1), column("codes", array("int16"))),
        column("later", "string", optional=True),
    ]
    properties = dict.fromkeys(("count", "tier"), "{logicalType: integer}") | {"id": PROPERTIES["id"]}
    properties |= dict.fromkeys(("name", "later"), "{logicalType: string}")
    properties["codes"] = "{logicalType: array, items: {logicalType: integer}}"
    row = {"id": 1, "name": "a", "count": 1, "tier": 2, "codes": [1], "later": None}
    now, earlier = (ChangeTable(each).insert(row) for each in (columns, columns[:-1]))
    now, earlier = (flattened(each) if is_flat else each for each in (now, earlier))
    own = TableStream(tmp_path, converter, properties=properties, schema=now[0].value.schema)
    [(key, value, headers)] = own.records(earlier)

    refused = [{"tier": 2**15}, {"tier": -(2**15) - 1}, {"count": 2**31}, {"codes": [2**15]}, {"later": "x"}]
    for changes in refused + [{"name": None}, {"tier": None}] * (converter in (JSON_SCHEMA, WRAPPED_JSON)):
        with pytest.raises(FieldError) as error:
            own.decoder.rewritten(value, headers, changes)
        assert error.value.path.removesuffix("[]") in changes
    fitting = {"tier": -(2**15), "count": 2**31 - 1, "codes": [2**15 - 1], "name": "b"}
    found = own.judge_records([(key, own.decoder.rewritten(value, headers, fitting), headers)])
    assert found.decoded.frame.row(0, named=True) == row | fitting
    if converter in (JSON_SCHEMA, WRAPPED_JSON):
        assert b'"count":null' in own.decoder.rewritten(value, headers, {"count": None, "later": None})
