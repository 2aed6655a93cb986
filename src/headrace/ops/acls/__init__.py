"""The Kafka ACLs that each role needs."""
