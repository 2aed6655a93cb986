"""dlt's REST client walks the API and counts the items. It stores nothing. Argument: the API's address."""

import os
import signal
import sys
import time
from pathlib import Path

os.environ["RUNTIME__DLTHUB_TELEMETRY"] = "false"

from dlt.sources.helpers.rest_client import RESTClient
from dlt.sources.helpers.rest_client.paginators import JSONResponseCursorPaginator

paginator = JSONResponseCursorPaginator(cursor_path="next", cursor_param="after")
client = RESTClient(sys.argv[1], paginator=paginator, data_selector="orders")
count = sum(len(page) for page in client.paginate("/orders"))
Path("partial").write_text(f"{count} {time.time()}")
Path("partial").rename("done")
signal.pause()
