"""What changed between two versions of a stream, whom that breaks, and whether it may pass. No I/O."""
