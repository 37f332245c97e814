"""Tools for testing your own guarded activities."""

from temporal_once.testing.environment import OnceEnvironment

__all__ = ["OnceEnvironment"]
