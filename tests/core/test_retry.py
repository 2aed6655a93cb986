from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from headrace.core import retry
from headrace.core.errors import Blocked, ConfigError, Unreachable
from headrace.core.retry import RetryPolicy


@pytest.fixture
def pauses(monkeypatch):
    """What was slept, on a clock that only sleeping moves."""
    slept = []
    monkeypatch.setattr(retry, "time", SimpleNamespace(sleep=slept.append, monotonic=lambda: sum(slept)))
    return slept


def test_pauses_grow_to_their_limit_and_none_follows_the_last_attempt(pauses):
    assert list(RetryPolicy(1, max_pause=5, max_attempts=6).attempts()) == [1, 2, 3, 4, 5, 6]
    assert pauses == [1, 2, 4, 5, 5]


def test_an_outage_of_any_length_does_not_overflow_the_pause():
    assert RetryPolicy(0.1, max_pause=3).pause_after(10**6) == 3


def test_jitter_only_shortens_a_pause():
    drawn = {RetryPolicy(4, jitter=0.5).pause_after(1) for _ in range(100)}
    assert len(drawn) > 1 and 2 <= min(drawn) <= max(drawn) <= 4


def test_one_attempt_is_made_after_the_timeout(pauses):
    assert not RetryPolicy(2, timeout=5).wait_until(lambda: False)
    assert pauses == [2, 2, 2]


def test_what_is_already_done_is_not_waited_for(pauses):
    assert RetryPolicy(2, timeout=0).wait_until(lambda: True)
    assert pauses == []


def test_a_call_outlasts_an_outage(pauses):
    assert RetryPolicy(1).call(Mock(side_effect=[Unreachable(), Blocked(), "answer"])) == "answer"


def test_the_last_error_is_raised_on_giving_up(pauses):
    with pytest.raises(Unreachable, match="second"):
        RetryPolicy(1, max_attempts=2).call(Mock(side_effect=[Unreachable("first"), Unreachable("second")]))


def test_another_error_is_not_retried(pauses):
    with pytest.raises(ConfigError):
        RetryPolicy(1).call(Mock(side_effect=[ConfigError(), "answer"]))
