"""Prometheus metrics, liveness and readiness."""
