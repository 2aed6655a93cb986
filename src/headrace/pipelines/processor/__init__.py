"""The transactional loop. It knows inputs, outputs and state, and nothing of contracts."""
