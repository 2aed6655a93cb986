import asyncio
import json
import shutil
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest
from aiokafka.admin import AIOKafkaAdminClient
from confluent_kafka import Producer
from faust.transport.drivers.aiokafka import credentials_to_aiokafka_auth

from headrace.client.agents import faust_app, faust_credentials, validated_topic
from headrace.core.errors import ConfigError
from tests.events import SCHEMA, avro, event, write_stream
from tests.kafka_workspace import REPOSITORY


def test_the_example_agent_gets_committed_records_only(deployment):
    for folder in "contracts", "schemas", "pipelines":
        shutil.copytree(REPOSITORY / folder, deployment.root / folder)
    deployment.apply(names=["orders"])
    manifest, schema = (
        deployment.catalog.get("orders"),
        json.loads((deployment.root / "schemas/order.avsc").read_text()),
    )
    producer = Producer(
        {"bootstrap.servers": deployment.env.bootstrap, "transactional.id": deployment.env.prefix}
    )
    producer.init_transactions(30)
    order = {"event_id": "e", "order_id": "o", "customer_id": "c", "status": "CREATED", "event_time": 0}
    for amount, end in (999, producer.abort_transaction), (5, producer.commit_transaction):
        producer.begin_transaction()
        value = avro({**order, "currency": "EUR", "total_amount": amount}, manifest.schema_id, schema)
        producer.produce(manifest.topics.validated, value, b"\xff", 0)
        producer.flush()
        end(30)
    agent = deployment.spawn(
        REPOSITORY / "examples/agents/largest.py", "worker", stderr=subprocess.PIPE, text=True
    )
    assert next(line for line in agent.stderr if "largest EUR" in line).split()[-1] == "5"


def test_an_agent_whose_workspace_differs_from_what_was_applied_gets_the_right_values(deployment):
    deployment.stream()
    value = avro(event(1, 7, revision=3), deployment.catalog.get("events").schema_id)
    id, account, amount, revision, *rest = SCHEMA["fields"]
    labels = {"name": "labels", "type": {"type": "map", "values": "int"}, "default": {"a": 1}}
    write_stream(deployment.root, schema={**SCHEMA, "fields": [id, account, revision, amount, *rest, labels]})
    app = faust_app("ahead", deployment.env)
    topic = validated_topic(app, "events", deployment.env, deployment.root)
    got = topic.schema.loads_value(
        app,
        SimpleNamespace(topic="t", partition=0, offset=0, timestamp=1.0, key=None, value=value, headers=()),
    )
    assert (got["amount"], got["revision"], got["labels"]) == (7, 3, {"a": 1})


def test_an_app_that_would_read_aborted_records_is_refused(env):
    app = faust_app("careless", env, processing_guarantee="at_least_once")
    with pytest.raises(ConfigError, match="exactly_once"):
        validated_topic(app, "orders", env)


def test_faust_s_client_trusts_the_environment_s_authority(env, tls):
    async def brokers():
        login = faust_credentials(
            replace(env, kafka={"security.protocol": "SSL", "ssl.ca.location": str(tls.authority)})
        )
        admin = AIOKafkaAdminClient(
            bootstrap_servers=f"127.0.0.1:{tls.port}", **credentials_to_aiokafka_auth(login)
        )
        await admin.start()
        try:
            return (await admin.describe_cluster())["brokers"]
        finally:
            await admin.close()

    assert [broker["port"] for broker in asyncio.run(brokers())] == [tls.port]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"security.protocol": "ssl", "ssl.keystore.password": "s3cret"}, "ssl.keystore.password"),
        ({"security.protocol": "sasl_ssl", "sasl.mechanisms": "OAUTHBEARER"}, "sasl.mechanism = OAUTHBEARER"),
    ],
)
def test_a_setting_that_faust_lacks_is_named(env, settings, named):
    with pytest.raises(ConfigError, match=f"no equivalent of {named}") as raised:
        faust_credentials(replace(env, kafka=settings))
    assert "s3cret" not in str(raised.value)
