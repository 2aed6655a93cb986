"""What a stream promises, and its rules as column expressions."""
