"""Rate limits that all workers share, through Redis."""
