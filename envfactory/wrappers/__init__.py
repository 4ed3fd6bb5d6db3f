"""Wrappers that act on whole batches, one per file. `pipeline/pipeline.py` decides their order."""
