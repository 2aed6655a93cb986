"""Kafka plumbing, which knows nothing of contracts.

To write: `transactions` (the one transactional producer), or `clients.Sender` outside a transaction.
To read: `latest` (the latest record by key or partition) or `scanner` (ranges of offsets).
To ask the brokers: `cluster`. `clients` makes every client, and `errors` sorts their errors.
"""
