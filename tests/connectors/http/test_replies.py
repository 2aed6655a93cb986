import gzip
import time
import tracemalloc

import httpx
import pytest

from headrace.connectors import Api, ItemIterator, PageRequest
from headrace.connectors.errors import (
    ApiUnavailable,
    BadReply,
    CredentialsRefused,
    ReplyTooLarge,
    RequestRefused,
    TokenExpired,
)
from headrace.connectors.http.replies import retry_after
from tests.connectors.loopback import Answer, ids, in_turn, rows

FIRST, LAST = {"rows": rows(1), "next": "a"}, {"rows": rows(2)}


def walk(server, **keys):
    with ItemIterator(server.connector(**keys)) as items:
        return ids(items)


@pytest.mark.parametrize(
    "fault",
    [
        Answer(status=429),
        Answer(status=429, headers={"Retry-After": "soon"}),
        Answer(status=403, headers={"Retry-After": "0.01"}),
        Answer(status=403, headers={"X-RateLimit-Remaining": "0"}),
        Answer({"message": "You have exceeded a secondary rate limit"}, 403),
        Answer(status=502),
        {"errors": [{"type": "RATE_LIMITED"}]},
        Answer(b"<html>Back soon</html>"),
        lambda socket: None,
        lambda socket: socket.write(b'HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{"rows": []}'),
    ],
)
def test_a_transient_fault_retries_the_same_token(serve, fault):
    server = serve(in_turn(FIRST, fault, LAST))
    assert walk(server) == [1, 2]
    assert server.asked[1].target == server.asked[2].target == "/rows?after=a"


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (Answer(status=401), CredentialsRefused),
        (Answer(status=403), CredentialsRefused),
        (Answer(status=400), RequestRefused),
        (Answer(status=404), RequestRefused),
        (Answer(status=410), TokenExpired),
        ({"ok": False}, RequestRefused),
        ({"ok": False, "rows": []}, RequestRefused),
        ({"errors": [{"message": "no such field"}], "rows": rows(2)}, RequestRefused),
        ({"data": []}, BadReply),
        (Answer(b"[" * 100_000), BadReply),
        ({"rows": [], "next": "x" * 20_000}, BadReply),
    ],
)
def test_a_permanent_fault_surfaces_at_once_and_typed(serve, fault, error):
    server = serve(in_turn(FIRST, fault))
    with pytest.raises(error, match=server.url):
        walk(server)
    assert len(server.asked) == 2


def test_the_file_can_say_what_success_looks_like(serve):
    server = serve(
        in_turn({**FIRST, "status": "ok", "errors": ["harmless"]}, {"status": "ok"}, {"status": "bad"})
    )
    assert walk(server, expect={"status": "ok"}, itemsOptional=True) == [1]
    with pytest.raises(RequestRefused, match="bad"):
        walk(server, expect={"status": "ok"}, itemsOptional=True)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "1.5"}, 1.5),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:30 GMT"}, 30),
        ({"Retry-After": "Wed, 21 Oct 2015 07:00:00 GMT"}, 0),
        ({"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "1445412500"}, 20),
        *[({"Retry-After": junk}, None) for junk in ("soon", "", "nan", "inf", "-5")],
    ],
)
def test_retry_after_is_a_number_a_date_by_the_servers_clock_or_junk(headers, seconds):
    assert retry_after(httpx.Headers({"Date": "Wed, 21 Oct 2015 07:28:00 GMT", **headers})) == seconds


def test_pauses_double_with_jitter_and_come_on_top_of_retry_after(serve, monkeypatch):
    limited = [Answer(status=429, headers={"Retry-After": seconds}) for seconds in ("100", "1e9")]
    server = serve(in_turn(*[Answer(status=500)] * 4, *limited, LAST))
    api = Api(server.connector(retry={"attempts": 7, "backoff": "1s", "maxBackoff": "4s"}))
    pauses = []
    monkeypatch.setattr(api.closed, "wait", pauses.append)
    assert ids(api.fetch(PageRequest()).items) == [2]
    api.close()
    bounds = [(0.5, 1), (1, 2), (2, 4), (2, 4), (102, 104), (3602, 3604)]
    assert all(low <= pause <= high for pause, (low, high) in zip(pauses, bounds, strict=True))
    assert pauses[2] != pauses[3]


def test_a_timeout_after_the_server_succeeded_loses_and_repeats_nothing(serve):
    def answer(asked):
        if len(server.asked) == 2:
            time.sleep(1)
        return LAST if asked.query else FIRST

    server = serve(answer)
    assert walk(server, limits={"replyTime": "400ms"}) == [1, 2]
    assert {asked.target for asked in server.asked[1:]} == {"/rows?after=a"}
    assert len(server.asked) >= 3


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nX: ", b'HTTP/1.1 200 OK\r\n\r\n{"rows": []}'])
def test_the_time_limit_covers_a_reply_that_trickles(serve, start):
    def trickle(socket):
        socket.write(start)
        while True:
            socket.write(b" ")
            time.sleep(0.01)

    with pytest.raises(ApiUnavailable, match=r"limits\.replyTime"):
        walk(serve(lambda asked: trickle), limits={"replyTime": "200ms"}, retry={"attempts": 1})


def test_a_reply_over_the_size_limit_is_refused(serve):
    with pytest.raises(ReplyTooLarge, match="1,000 bytes"):
        walk(serve(in_turn({"rows": rows(*range(500))})), limits={"replyBytes": 1000})


def test_the_size_limit_holds_while_decompressing(serve):
    bodies = [b'\xef\xbb\xbf{"rows": [{"id": 1}], "next": 1}', b" " * 50_000_000]
    server = serve(
        in_turn(*[Answer(gzip.compress(body), headers={"Content-Encoding": "gzip"}) for body in bodies])
    )
    with ItemIterator(server.connector(limits={"replyBytes": 100_000})) as items:
        tracemalloc.start()
        assert ids([next(items)]) == [1]
        with pytest.raises(ReplyTooLarge):
            next(items)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000_000


def test_the_items_of_a_reply_that_was_cut_short_stay_out_of_errors_and_logs(serve, caplog):
    server = serve(in_turn(Answer(b'{"rows": [{"email": "someone@example.com"}, {"em')))
    with (
        ItemIterator(server.connector()) as items,
        pytest.raises(ApiUnavailable, match="not JSON") as failure,
    ):
        next(items)
    assert "someone" not in str(failure.value) + caplog.text
