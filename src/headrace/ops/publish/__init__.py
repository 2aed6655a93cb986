"""`headrace publish`: sends a CSV, JSON or JSON Lines file to a stream, as JSON for the gate to validate.

`publisher` sends what `rows` reads, by `csv_file` or `json_file`, from the text in `source`. `fields` matches
the file's names and values to the schema, and `literals` parses numbers and dates.
"""

from headrace.ops.publish.rows import read_rows
from headrace.ops.publish.source import FileOptions, FileRow

__all__ = ["FileOptions", "FileRow", "read_rows"]
