"""Runs users' subclasses of `MujocoTask`."""
