"""PettingZoo's multi-agent envs."""
