"""A small schema registry with Confluent's REST interface, which keeps its schemas in Kafka."""
