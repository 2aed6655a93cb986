"""A worker's log, as lines of text or of JSON."""

import json
import logging
import os

from headrace.clock import show_time
from headrace.errors import discreet_traceback

#: A worker's child processes inherit it, and so log alike.
VARIABLE = "HEADRACE_LOG_FORMAT"


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": show_time(int(record.created * 1_000)),
            "level": record.levelname.lower(),
            "logger": record.name,
            "process": record.process,
            "thread": record.threadName,
            "message": record.getMessage(),
        }
        if record.exc_info and record.exc_info[1]:
            line["error"] = discreet_traceback(record.exc_info[1])
        return json.dumps(line)


def start_logging(form: str | None = None, *, others: int = logging.WARNING) -> None:
    """To standard error. `others` is the level for libraries."""
    if form:
        os.environ[VARIABLE] = form
    handler, as_json = logging.StreamHandler(), os.environ.get(VARIABLE) == "json"
    handler.setFormatter(
        JsonLines() if as_json else logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    )
    logging.basicConfig(handlers=[handler], level=others)
    logging.captureWarnings(as_json)
    logging.getLogger("headrace").setLevel(logging.INFO)
