"""Paginated APIs, read with no gap and no repeat. Nothing exported here needs Kafka."""

from headrace.connectors.api import Api
from headrace.connectors.checkpoint import Checkpoint, Gap
from headrace.connectors.connector import Connector, parse_connector, read_connector
from headrace.connectors.cursor import Cursor
from headrace.connectors.guarantees import Guarantee, guarantee
from headrace.connectors.items import Item
from headrace.connectors.iterator import ItemIterator
from headrace.connectors.page import Page, PageRequest
from headrace.connectors.reader import Batch, Reader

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
