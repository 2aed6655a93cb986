from headrace.core.clock import now_ms
from headrace.ops.check import check
from tests.events import event
from tests.pipelines.gate.stages.test_transitions import HOME, LIFETIME, life


def test_a_sample_is_validated_as_in_the_gate_also_once_a_state_is_forgotten(deployment):
    raw = deployment.create_topic("theirs", 1)
    deployment.stream(f"topics: {{raw: {raw}}}", account=HOME, more=life())
    moves = [
        (0, "begun before", "PAID"),
        (0, "forgotten", "NEW"),
        (0, "again", "NEW"),
        (1, "again", "PAID"),
        (2, "begun before", "SENT"),
        (LIFETIME + 2, "again", "NEW"),
        (LIFETIME + 2, "forgotten", "PAID"),
        (LIFETIME + 2, "never begun", "SENT"),
    ]
    start = now_ms() - 2 * LIFETIME
    for number, (time, account, state) in enumerate(moves):
        deployment.send([event(number, account=account, note=state)], partition=0, timestamp=start + time)
    deployment.send([event(5, account="again", note="NEW")], partition=0, timestamp=start + LIFETIME + 3)
    impact = check(deployment.workspace, env=deployment.env, sample=100).impact["events"]
    assert (impact.sampled, impact.more, [one.field for one in impact.rules]) == (9, 2, ["note"])
