"""Encodes captured episodes as MP4 files, outside the training loop."""
