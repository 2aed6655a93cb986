"""Examining an environment. Nothing here changes it."""
