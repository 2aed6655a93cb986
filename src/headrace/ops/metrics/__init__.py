"""A worker's Prometheus metrics and health probes.

`definitions` lists every metric, and `endpoints` serves them from the web process. `heartbeat` is how the
worker tells that process about its jobs.
"""
