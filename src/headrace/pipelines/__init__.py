"""Stream processing: the exactly-once `processor`, its `state`, and the `gate`, `join` and `limits` on it."""
