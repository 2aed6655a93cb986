"""The gate: one file a stage. Stages do no I/O."""
