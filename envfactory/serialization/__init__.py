"""Saved states of envs, the checkpoint format, and descriptions of settings."""
