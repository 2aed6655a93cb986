import shutil
from pathlib import Path

from headrace.config.documents import parse_document
from headrace.connectors import Api, parse_connector, read_connector
from tests.connectors.loopback import Answer, in_turn, one_pass

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name, origin, server):
    text = (EXAMPLES / "connectors" / name).read_text()
    assert origin in text
    return parse_connector(parse_document(text.replace(origin, server.url), name))


def test_the_stripe_example_reads_the_past_and_then_only_what_is_new(serve):
    def event(n):
        return {
            "id": f"evt_{n}",
            "type": "paid",
            "created": 1_700_000_000 + n * 60,
            "data": {"object": {"amount": n}},
        }

    def answer(asked):
        assert asked.headers["Authorization"] == "Bearer sk_example"
        found = [each for each in events if each["created"] >= int(asked.query.get("created[gte]", 0))][::-1]
        if after := asked.query.get("starting_after"):
            found = found[[each["id"] for each in found].index(after) + 1 :]
        limit = int(asked.query["limit"])
        return {"object": "list", "data": found[:limit], "has_more": len(found) > limit}

    events, environ = [event(n) for n in range(250)], {"STRIPE_API_KEY": "sk_example"}
    connector = example("stripe-events.yaml", "https://api.stripe.com", server := serve(answer))
    items, cursor = one_pass(Api(connector, environ=environ))
    assert [item.key for item in items] == [b"evt_%d" % n for n in reversed(range(250))]
    events += [event(250), event(251)]
    items, _ = one_pass(Api(connector, environ=environ), cursor)
    assert [item.json()["amount"] for item in items] == [251, 250]
    assert len(server.asked) == 4


def test_the_github_example_follows_links_through_a_rate_limit_and_finds_an_edit(serve):
    def issue(n, time):
        return {
            "number": n,
            "id": n,
            "user": {"login": "me"},
            "labels": [{"name": "bug"}],
            "updated_at": time,
        }

    def answer(asked):
        if len(server.asked) == 2:
            return Answer(
                status=403, headers={"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "1700000000"}
            )
        found = [each for each in issues.values() if each["updated_at"] >= asked.query["since"]]
        found.sort(key=lambda each: each["updated_at"], reverse=True)
        page, size = int(asked.query.get("page", 1)), int(asked.query["per_page"])
        link = f'<{server.url}{asked.target.partition("&page=")[0]}&page={page + 1}>; rel="next"'
        return Answer(
            found[(page - 1) * size : page * size], headers={"Link": link} if found[page * size :] else {}
        )

    issues = {n: issue(n, f"2024-02-01T{n // 60:02}:{n % 60:02}:00Z") for n in range(150)}
    issues[999], environ = issue(999, "2023-01-01T00:00:00Z"), {"GITHUB_TOKEN": "ghp_example"}
    connector = example("github-issues.yaml", "https://api.github.com", server := serve(answer))
    items, cursor = one_pass(Api(connector, environ=environ))
    assert [int(item.key) for item in items] == list(reversed(range(150)))
    issues[3] = issue(3, "2024-03-01T00:00:00Z")
    [item], _ = one_pass(Api(connector, environ=environ), cursor)
    assert (item.key, item.json()["author"], item.json()["labels"]) == (b"3", "me", ["bug"])


def test_the_python_example_reads_files_of_json_lines(serve, tmp_path):
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    names = ["a", "b"]
    server = serve(
        in_turn(names, Answer(b'{"id":1}\n{"id":2}'), Answer(status=503), names, Answer(b'{"n":0.10}'))
    )
    environ = {"EXPORTS_URL": server.url, "EXPORTS_TOKEN": "example"}
    items, _ = one_pass(
        Api(read_connector("connectors/exports.yaml", tmp_path), root=tmp_path, environ=environ)
    )
    assert [item.value for item in items] == [b'{"id":1}', b'{"id":2}', b'{"n":0.10}']
