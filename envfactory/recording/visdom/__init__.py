"""A run's page in Visdom."""
