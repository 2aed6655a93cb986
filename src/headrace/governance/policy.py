"""`ops/policy.yaml`: who is who, who may do what, and what a change needs."""

from collections.abc import Iterator
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, StrictInt

from headrace.config.documents import Location, Section, parse_document, suggestion
from headrace.config.units import Duration
from headrace.core.errors import InvalidFiles
from headrace.governance.events import Risk
from headrace.governance.signatures import public_key

POLICY_FILE = "ops/policy.yaml"
#: The policy's name as a resource.
POLICY = "policy"

Right = Literal[
    "propose", "execute", "pause", "resume", "rollback", "decide", "review", "steer", "breakGlass"
]
_OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Names = Annotated[tuple[str, ...], _OneOrMore]
Percent = Annotated[float, Field(ge=0, le=100, strict=True)]


class Person(Section):
    key: Annotated[tuple[Annotated[str, AfterValidator(public_key)], ...], _OneOrMore]
    roles: Names = ()


class ApprovalRequirement(Section):
    role: str | None = None
    approvals: StrictInt = Field(default=1, ge=0, le=20)
    #: How long an approval counts.
    lifetime: Duration = timedelta(days=3)


class ApprovalRule(ApprovalRequirement):
    resource: Names = ("*",)
    environment: Names = ("*",)
    risk: Risk | None = None

    def covers(self, resource: str, environment: str, risk: Risk) -> bool:
        spellings = resource, resource.rpartition("/")[2]
        return (
            self.risk in (None, risk)
            and any(fnmatchcase(name, pattern) for pattern in self.resource for name in spellings)
            and any(fnmatchcase(environment, pattern) for pattern in self.environment)
        )


class RolloutThresholds(Section):
    canary_percent: Percent = 25.0
    min_records: StrictInt = Field(default=100, ge=1)
    #: The share of records whose verdict may differ, beyond what the proposal expects.
    differ_percent: Percent = 1.0
    max_lag: StrictInt = Field(default=100_000, ge=0)
    stall: Duration = timedelta(seconds=60)
    patience: Duration = timedelta(minutes=5)
    lease: Duration = timedelta(minutes=2)


class Policy(Section):
    version: Literal[1] = 1
    people: dict[str, Person]
    rules: tuple[ApprovalRule, ...]
    #: Roles by right.
    may: dict[Right, Names] = Field(default_factory=dict)
    rollback: ApprovalRequirement = ApprovalRequirement(approvals=0)
    proposal_lifetime: Duration = timedelta(days=7)
    break_glass_lifetime: Duration = timedelta(hours=1)
    rollout: RolloutThresholds = RolloutThresholds()

    def owner(self, key: str) -> str | None:
        return next((name for name, person in self.people.items() if key in person.key), None)

    def roles(self, name: str) -> set[str]:
        return set(self.people[name].roles) if name in self.people else set()

    def allows(self, name: str, right: Right) -> bool:
        if right in self.may:
            return bool(self.roles(name) & set(self.may[right]))
        if right in ("rollback", "decide", "review", "steer"):
            return bool(self.roles(name) & {rule.role for rule in self.rules})
        return name in self.people and right != "breakGlass"

    def caution(self, environment: str) -> str | None:
        """A warning if no change of this policy could ever be approved, given that authors cannot."""
        rules = [rule for rule in self.rules if rule.approvals and rule.covers(POLICY, environment, "high")]
        for author in (name for name in self.people if self.allows(name, "propose")):
            roles = [role for name in self.people if name != author for role in self.roles(name)]
            if all(roles.count(rule.role or "") >= rule.approvals for rule in rules):
                return None
        return "too few people could approve a change of it, so only `change init --afresh` can replace it"

    def faults(self) -> Iterator[tuple[Location, str]]:
        for name, person in self.people.items():
            for other in {self.owner(key) for key in person.key} - {name}:
                yield ["people", name, "key"], f"{name} has the key of {other}; one key is one person"
        roles = [role for person in self.people.values() for role in set(person.roles)]
        needs: list[tuple[Location, ApprovalRequirement]] = [
            (["rules", n], rule) for n, rule in enumerate(self.rules)
        ]
        for place, need in [*needs, (["rollback"], self.rollback)]:
            if need.approvals and need.role is None:
                yield place, "say whose approvals count, with `role`"
            elif need.role and need.approvals > (count := roles.count(need.role)):
                hint = "" if count else suggestion(need.role, roles)
                wanted = f"{need.approvals} of the role {need.role}"
                yield place, f"this needs {wanted}, and there are {count}{hint}"
        for right, named in self.may.items():
            for role in set(named) - set(roles):
                yield ["may", right], f"no one has the role {role}{suggestion(role, roles)}"


@lru_cache(maxsize=16)
def parse_policy(text: str, environment: str) -> Policy:
    """Raises InvalidFiles."""
    document = parse_document(text, POLICY_FILE)
    policy = document.parse(Policy)
    faults = list(policy.faults())
    if not any(rule.approvals and rule.covers(POLICY, environment, "high") for rule in policy.rules):
        message = f"no rule asks for approval of the policy itself in {environment}; add one"
        faults.append((["rules"], message))
    if faults:
        raise InvalidFiles(document.finding(*fault) for fault in faults)
    return policy
