"""Third-party `gymnasium.vector.VectorEnv` objects, as a batch."""
