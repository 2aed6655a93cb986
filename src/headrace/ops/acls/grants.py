"""A role's ACLs in one workspace, and the arguments of kafka-acls that add them."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from headrace.client.workspace import Workspace
from headrace.errors import ConfigError
from headrace.ops.acls.resources import Resource, resources
from headrace.ops.acls.roles import rights_of

#: The operations on each resource.
Grants = Mapping[Resource, set[str]]


def grants(
    workspace: Workspace,
    prefix: str,
    role: str,
    names: Collection[str] = (),
    groups: Collection[str] = (),
    *,
    ahead: bool = True,
) -> Grants:
    """`names` narrows them to some streams and joins. `groups` are a consumer's own, without the prefix."""
    rights, found = rights_of(role), defaultdict[Resource, set[str]](set)
    if bool(groups) != (("Read", "own-group") in rights):
        raise ConfigError(
            f"--group is for consumers; leave it out for the role {role}"
            if groups
            else f"a {role} reads in a group of its own; name that with --group"
        )
    own = [("own-group", Resource("group", prefix + group)) for group in groups]
    for kind, resource in (*resources(workspace, prefix, names, ahead=ahead), *own):
        if operations := {operation for operation, of in rights if of == kind}:
            found[resource] |= operations
    return dict(sorted(found.items()))


def arguments(granted: Grants, principal: str) -> Iterator[str]:
    """One line for each run of kafka-acls, quoted for a shell or xargs."""
    alike = defaultdict(list)
    for resource, operations in granted.items():
        alike[resource.type, resource.pattern, tuple(sorted(operations))].append(resource.name)
    for (kind, pattern, allowed), names in alike.items():
        words = ["--add", "--allow-principal", principal, "--resource-pattern-type", pattern]
        words += [word for operation in allowed for word in ("--operation", operation)]
        yield shlex.join([*words, *(word for name in names for word in (f"--{kind}", name))])
