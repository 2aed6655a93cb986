"""Source connectors: paginated APIs, read with no gap and no repeat.

`config` models a connector's file. `api` fetches one page of `items`, from `http` or a Python `source`.
`paging` reads page after page and can resume. `runtime` writes the items to Kafka; nothing else needs Kafka.
"""

from headrace.connectors.api import Api
from headrace.connectors.config.connector import Connector, parse_connector, read_connector
from headrace.connectors.items import Item
from headrace.connectors.paging.cursor import Checkpoint, Cursor, Gap
from headrace.connectors.paging.iterator import Guarantee, ItemIterator, guarantee
from headrace.connectors.paging.reader import Batch, Reader
from headrace.connectors.source import Page, PageRequest

__all__ = [
    "Api",
    "Batch",
    "Checkpoint",
    "Connector",
    "Cursor",
    "Gap",
    "Guarantee",
    "Item",
    "ItemIterator",
    "Page",
    "PageRequest",
    "Reader",
    "guarantee",
    "parse_connector",
    "read_connector",
]
