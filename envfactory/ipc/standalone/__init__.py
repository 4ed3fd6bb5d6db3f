"""Modules that also run in external interpreters. They need only Python 3.8, NumPy and other standalone modules."""
