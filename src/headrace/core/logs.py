"""A worker's log, as lines of text or of JSON."""

import json
import logging
import os

from headrace.core.clock import show_time
from headrace.core.errors import safe_traceback

#: An environment variable, so that a worker's child processes log in the same format.
FORMAT_VARIABLE = "HEADRACE_LOG_FORMAT"
_TEXT = "%(asctime)s %(levelname)s %(message)s"


class JsonLogFormatter(logging.Formatter):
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
            line["error"] = safe_traceback(record.exc_info[1])
        return json.dumps(line)


def start_logging(form: str | None = None, *, others: int = logging.WARNING) -> None:
    """Logs to standard error, as `text` or `json`. `others` is the level for libraries."""
    if form:
        os.environ[FORMAT_VARIABLE] = form
    handler, as_json = logging.StreamHandler(), os.environ.get(FORMAT_VARIABLE) == "json"
    handler.setFormatter(JsonLogFormatter() if as_json else logging.Formatter(_TEXT))
    logging.basicConfig(handlers=[handler], level=others)
    logging.captureWarnings(as_json)
    logging.getLogger("headrace").setLevel(logging.INFO)
