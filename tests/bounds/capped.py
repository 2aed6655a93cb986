"""Runs every case under a cap on memory and processor time, and prints what came of each."""

import json
import resource

MEMORY = 2 * 2**30
#: For all cases together: several times what they take.
SECONDS = 90


def outcome(read, make):
    from headrace.core.errors import HeadraceError

    try:
        read(make())
    except (HeadraceError, ValueError) as error:
        return f"{'refused' if isinstance(error, HeadraceError) else 'ValueError'}: {str(error)[:500]}"
    return "read"


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    from tests.bounds.cases import CASES

    for name, (read, under, over, _) in CASES.items():
        print(json.dumps([name, outcome(read, under), outcome(read, over)]), flush=True)
