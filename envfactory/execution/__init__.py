"""Runs the sub-environments, either all in the main process or in shards that step in parallel."""
