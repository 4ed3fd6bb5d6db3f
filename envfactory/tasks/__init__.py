"""Batched tasks, which store many envs as arrays, and the batched physics that they run on."""
