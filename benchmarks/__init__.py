"""Headrace measured beside its peers on the real local stack. Run `python -m benchmarks --help`."""
