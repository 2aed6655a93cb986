"""Carrying an approved proposal out. All that an executor knows is in the audit topic and the ledger."""
