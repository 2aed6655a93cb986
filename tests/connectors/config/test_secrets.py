from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.connectors.config.secrets import Secrets


def knowing(value):
    secrets = Secrets({})
    secrets.add("KEY", value)
    return secrets


@pytest.mark.parametrize(
    ("value", "token"),
    [
        ("acme/Zürich", "/acme/Z%C3%BCrich"),
        ("bob@example.com", "u=bob%2540example.com"),
        ("acme/widgets", r"acme\/widgets"),
    ],
)
def test_a_value_is_hidden_and_comes_back_as_it_was_spelled(value, token):
    secrets = knowing(value)
    assert "${KEY:" in secrets.conceal(token)
    assert secrets.reveal(secrets.conceal(token)) == token


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(st.text("a25/@ +%\\$ü😀{", min_size=1, max_size=6), st.text("a$%{}25", max_size=4), st.data())
def test_any_mix_of_spellings_survives_the_round_trip(value, around, data):
    def spelled(one):
        once = quote(one, safe="")
        return data.draw(st.sampled_from([one, once, once.lower(), quote(once), one.replace("/", r"\/")]))

    secrets, token = knowing(f"hunter22{value}"), f"{around}hunter22{''.join(map(spelled, value))}{around}"
    assert "hunter22" not in secrets.conceal(token)
    assert secrets.reveal(secrets.conceal(token)) == token
