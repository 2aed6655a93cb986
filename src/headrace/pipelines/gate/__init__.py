"""The gate: it reads a stream's raw topic, and gives each record one outcome. Start with `pipeline.py`.

    pipeline             `run_stages`, the stages in order, and `Gate`, which holds what they need
    stages/              one file a stage
    batch                `GateBatch`, which every stage reads and marks

The rest are not stages:

    processor            runs the gate in a worker, and keeps it to the versions that are applied
    inbox                unpacks the records that other slots have forwarded
    canary               runs a proposed version beside the running one
    offline              runs the gate with no worker: for tests, `check` and dry runs
    pause                `pause` and `autoPause`
    quarantine_commands  replay, discard and the like, and the set of open quarantine records
    quarantine_deletion  retention in quarantine, and deletion from the middle of its topic
    writer_schemas       bounded look-ups of producers' schemas

What the gate stores for others to read is in `catalog.inbox`, `catalog.quarantine` and `catalog.erasures`.
"""
