"""Whether every broker, the registry and Redis answer."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from headrace import kafka
from headrace.client.catalog import Catalog
from headrace.cluster import Cluster
from headrace.errors import Unreachable
from headrace.ops.doctor.findings import Note, Notes, or_else
from headrace.pipelines.limits.connection import Connection
from headrace.schemas.registry import Registry
from headrace.settings import Environment, without_secrets


def advertised(cluster: Cluster) -> dict[int, str]:
    """The brokers that are up, by id. Raises Unreachable."""
    topic = Catalog(cluster).topic
    brokers = cluster.ask(lambda admin: admin.list_topics(topic, kafka.TIMEOUT)).brokers.values()
    return {
        one.id: f"[{one.host}]:{one.port}" if ":" in str(one.host) else f"{one.host}:{one.port}"
        for one in brokers
    }


def check_brokers(env: Environment, brokers: dict[int, str]) -> list[Note]:
    """Each with a client of its own, so that its certificate and login are tried too."""

    def visit(number: int) -> Note | None:
        try:
            advertised(Cluster(replace(env, bootstrap=brokers[number])))
        except Unreachable as error:
            fix = "open the way to that address, or correct the broker's advertised.listeners"
            return Note("unreachable", f"broker {number} advertises {brokers[number]}. {error}", fix)
        return None

    with ThreadPoolExecutor(32) as pool:
        notes = filter(None, pool.map(visit, brokers))
        return or_else(notes, f"every advertised broker answers: {', '.join(sorted(brokers.values()))}")


def check_registry(env: Environment) -> Notes:
    try:
        Registry(env.registry).latest(f"{env.prefix}headrace.doctor")
    except Unreachable as error:
        yield Note("unreachable", str(error), "start it, or correct `registry` in headrace.toml")
    else:
        yield Note("ok", f"{env.registry.url} answers")


def check_redis(env: Environment, users: list[str]) -> Notes:
    """`users` are the streams and connectors that need it."""
    if env.redis is None:
        fix = f"set `redis` under [env.{env.name}] in headrace.toml"
        yield (
            Note("error", f"{', '.join(users)} cannot run without Redis", fix)
            if users
            else Note("ok", "not needed")
        )
        return
    redis = Connection(env.redis)
    try:
        redis.call("EVAL", "return 1", 1, f"{env.prefix}headrace:doctor")
    except Unreachable as error:
        fix = f"start it, correct `redis` in headrace.toml, or permit scripts on {env.prefix}headrace:*"
        yield Note("unreachable" if users else "warning", str(error), fix)
    else:
        yield from or_else(_redis_settings(redis), f"{without_secrets(env.redis)} answers and runs scripts")


def _redis_settings(redis: Connection) -> Notes:
    try:
        info = redis.call("INFO")
    except Unreachable:
        yield Note("skipped", "it runs scripts, and does not show its settings", "let its user run INFO")
        return
    if info.get("role") == "slave":
        yield Note(
            "error", "this Redis is a replica, and takes no writes", "name its primary in headrace.toml"
        )
    if info.get("maxmemory") and (policy := info.get("maxmemory_policy")) != "noeviction":
        message = f"under {policy} a full Redis forgets counts, and too much then passes a limit"
        yield Note("warning", message, "set maxmemory-policy to noeviction")
