import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from headrace.connectors import Api, ItemIterator, Reader
from headrace.connectors.api import RequestBudget
from headrace.connectors.config.sections import BudgetSection
from headrace.core.errors import ConfigError
from tests.connectors.loopback import Answer, by_token, ids, in_turn, rows


def opened(server, env, requests, per, **keys):
    connector = server.connector(budget={"requests": requests, "per": per}, **keys)
    return Api(connector, redis=env.redis, prefix=env.prefix)


def test_racing_clients_with_wrong_clocks_get_exactly_the_budget(env, monkeypatch):
    def grants(_):
        budget = RequestBudget(BudgetSection(requests=50, per="1h"), "api", env.redis, env.prefix)
        granted = sum(budget.take() is None for _ in range(30))
        budget.close()
        return granted

    clock = iter(range(0, 10**12, 7200))
    with monkeypatch.context() as patch, ThreadPoolExecutor(6) as pool:
        patch.setattr(time, "time", lambda: next(clock))
        assert sum(pool.map(grants, range(6))) == 50
    with redis.Redis.from_url(env.redis) as client:
        [key] = client.keys(f"{env.prefix}*")
        assert 0 < client.ttl(key) <= 3600


def test_connectors_to_one_origin_share_a_budget_and_retries_count(serve, env):
    server = serve(in_turn(Answer(status=500), {"rows": rows(1)}))
    with ItemIterator(opened(server, env, 2, "1h")) as items:
        assert ids(items) == [1]
    with Reader(api := opened(server, env, 2, "1h", query={"other": 1})) as reader:
        while api.waiting is None:
            assert reader.read(wait=0.02) is None
        assert (api.waiting, len(server.asked)) == ("the request budget is spent", 2)


def test_a_spent_budget_comes_back(serve, env):
    with ItemIterator(opened(serve(by_token(rows(*range(20)))), env, 2, "50ms")) as items:
        assert ids(items) == list(range(20))


def test_with_redis_down_the_connector_waits_and_then_goes_on(serve, stack, env):
    server = serve(by_token(rows(1)))
    with Reader(api := opened(server, env, 9, "1h")) as reader:
        stack.stop("redis")
        try:
            while api.waiting is None:
                assert reader.read(wait=0.02) is None
            assert "Redis" in api.waiting and server.asked == []
        finally:
            stack.start("redis")
        assert ids(reader.read(wait=60).items) == [1]


def test_a_budget_without_redis_is_refused(serve):
    with pytest.raises(ConfigError, match="budget needs Redis"):
        Api(serve(None).connector(budget={"requests": 1, "per": "1s"}))
