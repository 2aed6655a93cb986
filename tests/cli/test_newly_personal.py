from tests.events import event, write_stream

MAIL = "ada@planted.example"
SHORT = "logicalTypeOptions: {maxLength: 3}"


def test_no_command_shows_a_message_from_before_its_field_was_personal(site):
    site.stream("partitions: 1", account="partitioned: true", note=SHORT)
    site.send([event(1, account="a", note=MAIL)], partition=0)
    site.drain(only=["gate"])
    assert MAIL in site.command("quarantine", "list", "events").stdout

    write_stream(
        site.root, pipeline="partitions: 1", account="partitioned: true", note=f"tags: [gdpr], {SHORT}"
    )
    for command in (
        ("quarantine", "list", "events"),
        ("quarantine", "show", "events"),
        ("trace", "events", "--key", "a"),
    ):
        shown = site.command(*command).stdout
        assert "maxLength" in shown and MAIL not in shown

    site.send([event(2, account="a", note=MAIL)], partition=0)
    site.drain(only=["gate"])
    assert "the value has more than 3" in site.command("trace", "events", "--key", "a").stdout
