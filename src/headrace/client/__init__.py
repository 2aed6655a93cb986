"""What producers and consumers import."""
