"""Subprocesses that can neither hang nor outlive their parent. This package does not depend on envs."""
