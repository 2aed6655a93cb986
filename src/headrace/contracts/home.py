"""Which fields make a stream's home key, as its pipeline and contract say."""

import re

from headrace.contracts.contract import Contract
from headrace.contracts.pipeline import Pipeline
from headrace.contracts.properties import Property
from headrace.schemas.avro import AvroSchema
from headrace.schemas.types import overlaps

#: The usual names of time partitions that are stored as text or integers.
_PERIOD = re.compile(
    r"((^|[._])(dt|ds|year|quarter|month|week|day|hour|yyyymm(dd)?)|(?<!up|li)(?<!candi)(?<!man)date)(_?key)?$"
)


def home_fields(pipeline: Pipeline, contract: Contract, schema: AvroSchema) -> tuple[str, ...]:
    """Empty where the Kafka key is the home key."""
    if pipeline.home is None:
        differs_in_repeats = any(overlaps(path, pipeline.dedupe.ignore) for path in contract.partitioned)
        return () if differs_in_repeats or is_storage_partitioning(contract, schema) else contract.partitioned
    if pipeline.home in ("key", "primaryKey"):
        return contract.primary_key if pipeline.home == "primaryKey" else ()
    return named_fields(pipeline)


def named_fields(pipeline: Pipeline) -> tuple[str, ...]:
    """The fields that `home` names itself."""
    if pipeline.home in (None, "key", "primaryKey"):
        return ()
    return (pipeline.home,) if isinstance(pipeline.home, str) else pipeline.home or ()


def is_storage_partitioning(contract: Contract, schema: AvroSchema) -> bool:
    """Whether `partitioned` groups records by time, or into a few classes, as a table's partitions do.

    Such a home key would put most records on one partition.
    """
    fields = [one for one in contract.layout.properties if one.field.path in contract.partitioned]
    if not fields or (contract.primary_key and set(contract.primary_key) <= set(contract.partitioned)):
        return False
    enums = {node.path for node in schema.root.walk() if node.kind == "enum"}
    few = (one.field.path in enums or one.logical_type == "boolean" or one.part["enum"] for one in fields)
    return any(map(_is_time, fields)) or all(few)


def _is_time(prop: Property) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", prop.field.path).lower()
    return (
        prop.field.dtype.is_temporal()
        or prop.logical_type in ("date", "timestamp", "time")
        or prop.options["format"].text in ("date", "date-time")
        or bool(_PERIOD.search(name))
    )
