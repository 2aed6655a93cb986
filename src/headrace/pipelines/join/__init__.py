"""Proximity joins: two validated streams in, their near pairs out. Runs on the same loop as the gate."""
