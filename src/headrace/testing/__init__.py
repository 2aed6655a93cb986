"""Judging records in tests, with no broker."""
