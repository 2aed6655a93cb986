"""What the checker found wrong, and what it counted on the way."""

from collections import Counter, defaultdict

KINDS = (
    "sends",
    "lost",
    "doubled",
    "reordered",
    "misjudged",
    "limit",
    "altered",
    "connector",
    "pairs",
    "ledger",
)

_EXAMPLES = 5


class Findings:
    def __init__(self) -> None:
        self.wrong: Counter[str] = Counter()
        self.examples: defaultdict[str, list[str]] = defaultdict(list)
        self.counted: Counter[str] = Counter()

    def add(self, kind: str, example: str) -> None:
        self.wrong[kind] += 1
        if self.wrong[kind] <= _EXAMPLES:
            self.examples[kind].append(example)

    def lines(self) -> list[str]:
        return [f"{kind}: {example}" for kind, examples in self.examples.items() for example in examples]
