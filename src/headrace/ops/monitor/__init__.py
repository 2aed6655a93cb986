"""The monitor: judges objectives, says each stream's health, and alerts owners."""
