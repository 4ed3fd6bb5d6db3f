"""The interfaces and records that the rest of the package shares. Nothing here imports the rest."""
