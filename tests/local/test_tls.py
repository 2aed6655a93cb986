import time

import pytest
import trustme
from confluent_kafka import KafkaError, TopicPartition
from confluent_kafka.admin import NewTopic

from headrace.config.settings import load_environment
from headrace.kafka import clients


@pytest.fixture
def trusting(env, tls, tmp_path):
    def trusting(authority):
        (tmp_path / "headrace.toml").write_text(f"""\
[env.tls]
bootstrap = "127.0.0.1:{tls.port}"
registry = "{env.registry.url}"
prefix = "{env.prefix}"

[env.tls.kafka]
security.protocol = "SSL"
ssl.ca.location = "{authority}"
""")
        return load_environment(tmp_path, "tls")

    return trusting


def test_a_record_is_written_and_read_over_tls(trusting, tls):
    env = trusting(tls.authority)
    topic, admin = f"{env.prefix}orders", clients.admin_client(env)
    admin.create_topics([NewTopic(topic, 1)])[topic].result(30)
    assert [broker.port for broker in admin.list_topics(timeout=30).brokers.values()] == [tls.port]
    producer = clients.producer(env, {})
    producer.produce(topic, b"in")
    assert producer.flush(30) == 0
    with clients.consumer(env, "reader") as consumer:
        consumer.assign([TopicPartition(topic, 0, 0)])
        assert consumer.poll(30).value() == b"in"


def test_a_broker_that_another_authority_signed_is_refused(trusting, tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    errors = []
    producer = clients.producer(trusting(tmp_path / "other.pem"), {"error_cb": errors.append})
    deadline = time.monotonic() + 30
    while not errors and time.monotonic() < deadline:
        producer.poll(0.1)
    assert errors[0].code() == KafkaError._SSL
    assert "certificate verify failed" in errors[0].str()
