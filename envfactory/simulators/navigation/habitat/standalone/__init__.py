"""Runs in external interpreters, so it is limited to Python 3.8, NumPy and other standalone modules."""
