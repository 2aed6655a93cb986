import pytest

from headrace.client.sending import Sender
from headrace.errors import ConfigError
from headrace.ops.monitor.acks import acks_topic, read_acks

ACK = b'{"version":1,"acks":[{"breach":"b","rule":"r","by":"ann","time":1,"seconds":2}]}'


def test_junk_among_acknowledgements_is_skipped_and_a_later_format_is_refused(site):
    def write(*values):
        with Sender(site.env) as sender:
            for value in values:
                sender.send(acks_topic(site.cluster), 0, b"events", value)

    site.create_topic("headrace.acks", 1)
    write(b"junk", ACK, None, b"[]", b"\xff")
    assert [one.by for one in read_acks(site.cluster, "events").values()] == ["ann"]
    write(b'{"version":2}')
    with pytest.raises(ConfigError, match="upgrade Headrace"):
        read_acks(site.cluster, "events")
