from tests.events import event
from tests.governance.deployment import GovernedDeployment
from tests.kafka_workspace import eventually


def test_a_governed_stream_that_asks_for_its_home_is_answered_by_a_rollout(deployment, headrace):
    deployment.stream()
    governed = GovernedDeployment(deployment)
    with deployment.running(only=["gate"]):
        deployment.send([event(1, account="ann")], key=lambda _: b"ann")
        eventually(lambda: deployment.outcome_counts() == (1, 1, 0, 0))
        deployment.send([event(1, account="ann"), event(2), event(2)], partition=0, key=lambda _: b"stray")
        eventually(lambda: deployment.status()["waiting"])
        headrace("pause", "events", "--reason", "home", by="bob")
        governed.edit("schema: ", "home: primaryKey\nschema: ", "pipelines/events.yaml")
        id = governed.approved()
        for _ in "canary", "all":
            assert "is paused" in headrace("change", "execute", id, by="cat", status=1)
            headrace("change", "decide", id, "proceed", "--reason", "paused", by="bob")
        assert "is SUCCEEDED" in headrace("change", "execute", id, by="cat")
        headrace("resume", "events", "--reason", "answered", by="bob")
        eventually(lambda: deployment.outcome_counts() == (4, 2, 0, 2))
