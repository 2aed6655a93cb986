"""All that Kafka stores about a stream, each with its reader.

In the catalog topic (`catalog`): manifests, pauses, inferred homes, retention marks and erasures.
In topics of their own: the inbox, the ledger, health, the monitor's state, quarantine and rejections.
"""
