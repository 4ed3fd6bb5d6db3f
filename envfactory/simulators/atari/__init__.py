"""Atari games with DeepMind's preprocessing, on envpool or on ale-py."""
