import logging

import pytest

from headrace.connectors import Api, Connector, ItemIterator
from headrace.connectors.errors import BadReply, PermanentError, ReplyTooLarge
from headrace.core.errors import ConfigError
from tests.connectors.loopback import Answer


def api(tmp_path, code, python="source.py:fetch", **keys):
    (tmp_path / "source.py").write_text(
        f"from headrace.connectors import Page\ndef fetch(request):\n    {code}\n"
    )
    connector = Connector(stream="s", python=python, options={"key": "${KEY}"}, **keys)
    return Api(connector, root=tmp_path, environ={"KEY": "s3cr3t-key"})


def test_a_functions_token_is_stored_without_secrets_and_comes_back_whole(tmp_path):
    code = (
        "return Page([request.token]) if request.token else Page([1], {'k': [request.options['key'], '$']})"
    )
    with ItemIterator(api(tmp_path, code)) as items:
        next(items)
    assert "s3cr3t" not in items.checkpoint()
    with ItemIterator(api(tmp_path, code), items.checkpoint()) as items:
        assert [item.json() for item in items] == [{"k": ["s3cr3t-key", "$"]}]


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        (
            "raise KeyError(request.options['key'])",
            PermanentError,
            r"KeyError: '\$\{KEY\}' \(at source.py:3\)",
        ),
        ("return [1]", BadReply, "must return"),
        ("return Page([object()])", PermanentError, "TypeError"),
        ("return Page(['x' * 2000])", ReplyTooLarge, "1,000 bytes"),
    ],
)
def test_a_functions_fault_is_typed_and_redacted(tmp_path, code, error, message):
    with (
        ItemIterator(api(tmp_path, code, limits={"replyBytes": 1000})) as items,
        pytest.raises(error, match=message),
    ):
        next(items)


@pytest.mark.parametrize("python", ["source.py:other", "other.py:fetch", "headrace.nowhere:fetch"])
def test_a_function_that_is_not_there_is_named(tmp_path, python):
    with pytest.raises(ConfigError, match=python.partition(":")[0]):
        api(tmp_path, "pass", python)


def test_what_httpx_logs_for_a_function_is_redacted(tmp_path, serve, caplog):
    caplog.set_level(logging.DEBUG)
    server = serve(lambda asked: Answer([1], headers={"Link": asked.target}))
    code = f"import httpx; return Page(httpx.get('{server.url}', params=request.options).json())"
    with ItemIterator(api(tmp_path, code)) as items:
        next(items)
    assert "s3cr3t" not in caplog.text and caplog.text.count("?key=${KEY}") == 2
