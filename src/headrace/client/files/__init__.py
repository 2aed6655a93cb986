"""Reads the CSV, JSON and JSON Lines files that `publish` takes, as JSON objects for the gate to judge."""

from headrace.client.files.options import FileOptions
from headrace.client.files.rows import read_rows
from headrace.client.files.source import Row

__all__ = ["FileOptions", "Row", "read_rows"]
