"""Reads the CSV, JSON and JSON Lines files that `publish` takes, as JSON objects for the gate to judge."""

from headrace.ops.publish.rows import read_rows
from headrace.ops.publish.source import FileOptions, FileRow

__all__ = ["FileOptions", "FileRow", "read_rows"]
