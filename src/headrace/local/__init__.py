"""The local stack: Kafka, Redis and a schema registry on loopback."""
