"""`headrace run`: one process that runs gates, joins, connectors, the monitor and the console as jobs.

`run` chooses the jobs, or `governed` does from the approved files. `context` is what they are started with,
and `supervisor` gives each a thread and retries it. `connectors`, `web` and the `*_process` modules make jobs
of other packages' work. `raw_retention` deletes raw records that have been read.
"""
