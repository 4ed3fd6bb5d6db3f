"""Exceptions that the main process recognizes by class name."""


class OptionError(ValueError):
    """Raised in the main process as `envfactory.core.errors.OptionError`."""
