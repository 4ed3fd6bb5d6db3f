"""Writes and reads a run's files."""
