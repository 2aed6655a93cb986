"""A data-contract gate for Kafka."""
