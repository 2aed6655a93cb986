import time

import pytest
from confluent_kafka import KafkaError, TopicPartition
from confluent_kafka.admin import NewTopic
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.error import SchemaRegistryError

from headrace.config.settings import load_environment
from headrace.kafka import clients


@pytest.fixture
def login(secured, tmp_path, monkeypatch):
    def login(**wrong):
        for name, value in {**secured.variables, **wrong}.items():
            monkeypatch.setenv(name, value)
        (tmp_path / "headrace.toml").write_text(secured.toml)
        return load_environment(tmp_path, secured.name)

    return login


def registry(env):
    return SchemaRegistryClient({"url": env.registry.url, "timeout": 30, **env.registry.options})


def test_a_sasl_login_commits_a_transaction_and_reads_it(login):
    env = login()
    topic, admin = f"{env.prefix}orders", clients.admin_client(env)
    admin.create_topics([NewTopic(topic, 1)])[topic].result()
    producer = clients.producer(env, {"transactional.id": topic})
    producer.init_transactions(30)
    producer.begin_transaction()
    producer.produce(topic, b"in")
    producer.commit_transaction(30)
    with clients.consumer(env, "reader") as consumer:
        consumer.assign([TopicPartition(topic, 0, 0)])
        assert consumer.poll(30).value() == b"in"


def test_a_wrong_sasl_password_is_refused(login):
    errors = []
    producer = clients.producer(login(KAFKA_PASSWORD="wrong"), {"error_cb": errors.append})
    deadline = time.monotonic() + 30
    while not errors and time.monotonic() < deadline:
        producer.poll(0.1)
    assert errors[0].code() == KafkaError._AUTHENTICATION


def test_the_registry_takes_the_right_password(login, env):
    schema_id = registry(login()).register_schema(f"{env.prefix}value", Schema('"string"'))
    assert registry(env).get_latest_version(f"{env.prefix}value").schema_id == schema_id


def test_the_registry_refuses_a_wrong_password(login):
    with pytest.raises(SchemaRegistryError) as raised:
        registry(login(REGISTRY_PASSWORD="wrong")).get_subjects()
    assert raised.value.http_status_code == 401
