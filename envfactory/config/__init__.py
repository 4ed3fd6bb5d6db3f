"""The options of a run: their declarations and their validation."""
