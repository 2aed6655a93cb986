"""A column that holds JSON text is no ordinary string."""

import pytest

from headrace.schemas.model.resolution import resolver
from headrace.schemas.model.types import FieldError, Type


def test_a_string_is_not_resolved_to_json_text_nor_the_reverse():
    string, text = Type("string", "x"), Type("string", "x", is_text=True)
    for writer, reader in ((string, text), (text, string)):
        with pytest.raises(FieldError):
            resolver(writer, reader)
