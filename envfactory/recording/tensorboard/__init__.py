"""Curves and videos as TensorBoard events."""
