"""A partition's state: journalled in Kafka, cached in RocksDB behind Bloom filters."""
