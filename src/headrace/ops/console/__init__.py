"""The web console, and the process that serves it and the metrics."""
