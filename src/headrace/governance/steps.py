"""The rules inside a rollout: its steps, their verdicts, its targets, and a person's decision."""

from msgspec.structs import replace

from headrace.errors import Refused
from headrace.governance import events as e
from headrace.governance.book import Act, Book, Handling, Word, require_reason
from headrace.governance.execution import executing, on_trial, require_rights
from headrace.governance.policy import Thresholds


def weigh(evidence: e.Evidence, expect: e.Expectation, limits: Thresholds) -> tuple[e.Verdict, str]:
    """The best verdict that a stream's evidence allows, and why."""
    if evidence.lag > limits.max_lag:
        return "failed", f"the lag is {evidence.lag:,}, and the most is {limits.max_lag:,}"
    if evidence.records < limits.min_records:
        return "inconclusive", f"{evidence.records:,} records were judged, of {limits.min_records:,} needed"
    for verb, count, expected in (
        ("refused", evidence.stricter, expect.stricter),
        ("accepted", evidence.looser, expect.looser),
    ):
        if 100 * count > (most := expected + limits.differ_percent) * evidence.records:
            return "failed", f"it alone {verb} {count:,} of {evidence.records:,} records, over {most:g}%"
    return "passed", ""


def renew(book: Book, act: Act, body: e.Renewed) -> Handling:
    yield


def begin(book: Book, act: Act, body: e.Begun) -> Handling:
    proposal, rollout = executing(book, body.proposal)
    require_rights(book, proposal, rollout)
    last = rollout.step and rollout.step.step, rollout.verdict
    if rollout.outcome or last != ((None, None) if body.step == "canary" else ("canary", "passed")):
        raise Refused(f"the step {body.step} of {proposal.id} is not due")
    yield
    rollout.step, rollout.since, rollout.verdict, rollout.acks = body, act.time, None, {}


def acknowledge(book: Book, act: Act, body: e.Acknowledged) -> Handling:
    """Anyone who may write the audit topic could have written it, so it changes nothing."""
    _require_due(book, body.proposal, body)
    yield


def confirm(book: Book, act: Act, body: e.Confirmed) -> Handling:
    rollout = executing(book, body.proposal)[1]
    for ack in body.acks:
        _require_due(book, body.proposal, ack)
    yield
    rollout.acks |= {f"{ack.resource} {ack.worker}": ack for ack in body.acks}


def _require_due(book: Book, id: str, ack: e.Acknowledged) -> None:
    proposal, rollout = executing(book, id)
    if (ack.proposal, ack.step) != (id, rollout.due) or ack.resource not in proposal.after:
        raise Refused(f"{proposal.id} is not at the step {ack.step} for {ack.resource}")


def judge(book: Book, act: Act, body: e.Judged) -> Handling:
    """An inconclusive step may be judged again, once more records have come."""
    proposal, rollout = executing(book, body.proposal)
    in_hand = rollout.step and rollout.step.step == body.step and not rollout.outcome
    if not in_hand or rollout.verdict in ("passed", "failed"):
        raise Refused(f"the step {body.step} of {proposal.id} awaits no verdict")
    for stream in on_trial(book, proposal) if body.verdict == "passed" else ():
        evidence = body.evidence.get(stream, e.Evidence(0))
        verdict, why = weigh(evidence, proposal.content.expect, book.policy.rollout)
        if verdict != "passed":
            raise Refused(f"{stream} has not passed: {why}")
    yield
    rollout.verdict = body.verdict
    rollout.judgements.append(body)


def run_target(book: Book, act: Act, body: e.TargetRun) -> Handling:
    rollout = executing(book, body.proposal)[1]
    last = rollout.targets.get(body.target)
    if last and last.status == "done":
        raise Refused(f"the target {body.target} is done already")
    if body.status != "begun" and not (last and last.status == "begun"):
        raise Refused(f"the target {body.target} has not been begun")
    if body.status == "begun" and last and last.status != "failed" and not last.repeatable:
        raise Refused(f"the result of {body.target} is unknown, and it cannot be repeated; a person decides")
    yield
    repeatable = last.repeatable if last and body.status != "begun" else body.repeatable
    rollout.targets[body.target] = replace(body, repeatable=repeatable)


def decide(book: Book, act: Act, body: e.Decided) -> Handling:
    """The author may stop a rollout, but never wave it on."""
    proposal, rollout = executing(book, body.proposal)
    require_reason(body.reason)
    if body.proceed and act.by in book.aliases(proposal.author):
        raise Refused(f"{act.by} is the author of {proposal.id}; someone else must decide that it goes on")
    if body.target or act.by != proposal.author:
        book.require(act.by, "decide")
    if body.target:
        if not (run := rollout.targets.get(body.target)) or run.status != "unknown":
            raise Refused(f"the target {body.target} awaits no decision")
        yield
        rollout.targets[body.target] = replace(run, status="done" if body.proceed else "failed")
        return
    waiting = rollout.verdict == "inconclusive" and rollout.step and rollout.step.step == body.step
    if rollout.outcome or (body.proceed and not waiting):
        raise Refused(f"{proposal.id} awaits no such decision")
    yield
    rollout.verdict = "passed" if body.proceed else "failed"
    if not body.proceed:
        proposal.closing = proposal.closing or Word(act.by, act.time, f"stopped: {body.reason}")
