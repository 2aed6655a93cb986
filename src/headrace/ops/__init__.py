"""What operators do to a stream: apply, run, seek, status and quarantine."""
