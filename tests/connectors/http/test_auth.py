import base64
import logging
import traceback
from urllib.parse import parse_qs, quote, quote_plus

import pytest

from headrace.connectors import Api, ItemIterator
from headrace.connectors.config.secrets import Secrets
from headrace.connectors.errors import BadReply, CredentialsRefused, ForeignOrigin, RequestRefused
from headrace.core.errors import ConfigError
from tests.connectors.loopback import Answer, by_token, ids, in_turn, rows

KEY = "s3cr3t/k+y =="
LINKS = {"style": "next_url", "path": "next"}
IN_QUERY = {"type": "api_key", "param": "key", "key": "${KEY}"}


def opened(server, checkpoint=None, key=KEY, **keys):
    return ItemIterator(Api(server.connector(**keys), environ={"KEY": key + "\n"}), checkpoint)


def oauth(issuer, **keys):
    return {"type": "oauth2", "tokenUrl": issuer.url, "clientId": "me", "clientSecret": "${KEY}", **keys}


@pytest.mark.parametrize(
    ("auth", "header", "value"),
    [
        ({"type": "bearer", "token": "${KEY}"}, "Authorization", f"Bearer {KEY}"),
        ({"type": "api_key", "header": "X-Key", "key": "${KEY}"}, "X-Key", KEY),
        (
            {"type": "basic", "username": "me", "password": "${KEY}"},
            "Authorization",
            "Basic " + base64.b64encode(f"me:{KEY}".encode()).decode(),
        ),
    ],
)
def test_credentials_are_sent_and_an_error_that_echoes_them_is_redacted(serve, auth, header, value):
    server = serve(lambda asked: Answer({"refused": asked.headers[header]}, 401))
    with opened(server, auth=auth) as items, pytest.raises(CredentialsRefused) as caught:
        next(items)
    assert server.asked[0].headers[header] == value
    assert value[-10:] not in str(caught.value)


def test_a_variable_that_is_not_set_is_named(serve):
    with pytest.raises(ConfigError, match="KEY is empty or not set"):
        Api(serve(None).connector(auth=IN_QUERY), environ={})


def test_a_key_that_http_cannot_carry_is_refused_without_showing_it(serve):
    auth = {"type": "bearer", "token": "${KEY}"}
    with opened(serve(None), key="s3cr3t\nmore", auth=auth) as items, pytest.raises(RequestRefused) as caught:
        next(items)
    assert "s3cr3t" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("spell", [quote, quote_plus, lambda key: quote(key, safe="").lower()])
def test_a_key_that_the_api_echoes_shows_in_no_log_error_repr_or_checkpoint(serve, caplog, spell):
    caplog.set_level(logging.DEBUG)
    link = f"/rows?page=2&key={spell(KEY)}"
    first = Answer({"rows": rows(1), "next": link}, headers={"Link": f"<{link}>"})
    server = serve(in_turn(first, Answer({"busy": link}, 503), Answer({"bad": link, "key": KEY}, 400)))
    with opened(server, auth=IN_QUERY, paging=LINKS) as items:
        next(items)
        with pytest.raises(RequestRefused) as caught:
            next(items)
        saved = items.checkpoint()
        gap = items.skip("test", to=link)
    assert [asked.query["key"] for asked in server.asked] == [KEY] * 3
    assert "HTTP 503" in caplog.text
    assert caught.value.__context__ is None
    shown = [
        caplog.text,
        repr(caught.value),
        saved,
        repr(gap),
        repr(vars(items)),
        repr(server.connector(auth=IN_QUERY)),
    ]
    assert "s3cr3t" not in "".join(shown)

    server.answer = in_turn({"rows": rows(2)})
    with opened(server, saved, key="rotated-key", auth=IN_QUERY, paging=LINKS) as items:
        assert ids(items) == [2]
    assert server.asked[-1].target == "/rows?page=2&key=rotated-key"


def test_a_link_without_the_key_gets_it_and_keeps_its_spelling(serve):
    server = serve(in_turn({"rows": [], "next": "/rows?a=%7e+1&b"}, {"rows": rows(1)}))
    with opened(server, key="abc", auth=IN_QUERY, paging=LINKS) as items:
        assert ids(items) == [1]
    assert server.asked[1].target == "/rows?a=%7e+1&b&key=abc"


@pytest.mark.parametrize("token", ["${KEY}", "$$", "a$b${HOME}", "xabc abc", ["abc", {"n": 1}]])
def test_concealing_a_token_can_be_undone_and_never_lets_an_api_ask_for_a_variable(token):
    secrets = Secrets({"KEY": "abc", "HOME": "/home/me"})
    secrets.expand("${KEY}")
    assert secrets.reveal(secrets.conceal(token)) == token


@pytest.mark.parametrize("by", ["link", "redirect"])
def test_nothing_is_sent_to_another_origin(serve, by):
    other = serve(in_turn({"rows": []}))
    answer = (
        {"rows": [], "next": other.url}
        if by == "link"
        else Answer(status=302, headers={"Location": other.url})
    )
    with opened(serve(in_turn(answer)), auth=IN_QUERY, paging=LINKS) as items, pytest.raises(ForeignOrigin):
        next(items)
    assert other.asked == []


def test_redirects_within_the_origin_are_followed_but_not_for_ever(serve):
    moved = Answer(status=307, headers={"Location": "/new"})
    server = serve(in_turn(moved, {"rows": rows(1), "next": "x"}, moved))
    with opened(server, auth={"type": "bearer", "token": "${KEY}"}, body={"a": 1}) as items:
        assert ids([next(items)]) == [1]
        with pytest.raises(BadReply, match="redirects"):
            next(items)
    second = server.asked[1]
    assert (second.target, second.json, second.headers["Authorization"]) == (
        "/new",
        {"a": 1},
        f"Bearer {KEY}",
    )


def test_an_access_token_that_expires_mid_walk_is_renewed(serve):
    issuer = serve(lambda asked: {"access_token": f"token-number-{len(issuer.asked)}", "expires_in": 3600})
    table = by_token(rows(*range(12)))

    def answer(asked):
        valid = "Bearer token-number-1" if len(server.asked) <= 2 else "Bearer token-number-2"
        return table(asked) if asked.headers["Authorization"] == valid else Answer(status=401)

    server = serve(answer)
    with opened(server, auth=oauth(issuer, scope="read")) as items:
        assert ids(items) == list(range(12))
    assert [asked.body for asked in issuer.asked] == [b"grant_type=client_credentials&scope=read"] * 2
    assert base64.b64decode(issuer.asked[0].headers["Authorization"][6:]).decode() == f"me:{quote_plus(KEY)}"


def test_an_access_token_is_renewed_when_its_life_is_over_and_stays_out_of_checkpoints(serve):
    issuer = serve(lambda asked: {"access_token": f"token-number-{len(issuer.asked)}", "expires_in": "0"})
    server = serve(in_turn({"rows": rows(1), "next": "/rows?access_token=token-number-1"}, {"rows": rows(2)}))
    with opened(server, auth=oauth(issuer, clientAuth="body"), paging=LINKS) as items:
        next(items)
        assert "token-number" not in items.checkpoint()
        assert ids(items) == [2]
    assert server.asked[1].query == {"access_token": "token-number-2"}
    assert parse_qs(issuer.asked[0].body.decode())["client_secret"] == [KEY]


@pytest.mark.parametrize(
    "grant", [{"access_token": "not-good-enough"}, Answer({"error": "invalid_client"}, 400), {}]
)
def test_a_client_that_is_refused_is_not_tried_for_ever(serve, grant):
    issuer = serve(in_turn(grant))
    with (
        opened(serve(in_turn(Answer(status=401))), auth=oauth(issuer)) as items,
        pytest.raises(CredentialsRefused),
    ):
        next(items)
    assert len(issuer.asked) <= 2
