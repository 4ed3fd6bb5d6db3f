"""Runs in other interpreters too, so it keeps to Python 3.8 and NumPy, and imports only other standalone modules."""
