"""What a fuzz target is."""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from headrace.core.errors import HeadraceError


@dataclass(frozen=True)
class Target:
    #: Says whether the input was accepted, or raises HeadraceError. Anything else is a fault of the product.
    parse: Callable[[bytes], bool]
    seeds: Callable[[], list[bytes]]
    #: From the seeds, a mutation that keeps an input's syntax whole. Half of all mutations are of bytes.
    mutation: Callable[[list[bytes]], Callable[[bytes, Random], bytes]] | None = None

    def accepts(self, data: bytes) -> bool:
        try:
            return self.parse(data)
        except HeadraceError as error:
            assert str(error), "a refusal says why"
            return False
