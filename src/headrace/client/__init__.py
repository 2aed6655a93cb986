"""What producers and consumers import: `producer` (with `delivery`), `consumer`, and `agents` for Faust.

Each name is loaded at its first use, so importing the package is cheap.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from headrace.client.consumer import Consumer
    from headrace.client.delivery import Undelivered
    from headrace.client.producer import Producer, Rejected
    from headrace.client.streams import Record

__all__ = ["Consumer", "Producer", "Record", "Rejected", "Undelivered"]

_MODULES = {
    "Consumer": "consumer",
    "Record": "streams",
    "Producer": "producer",
    "Rejected": "producer",
    "Undelivered": "delivery",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
