"""The transactional loop, its state, and the stages of the gate."""
