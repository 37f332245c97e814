"""Helpers for workflow code. They are deterministic, and safe to import in the sandbox."""

from temporal_once.workflow.executing import ActivityOptions, execute, failed_with
from temporal_once.workflow.saga import Saga

__all__ = ["ActivityOptions", "Saga", "execute", "failed_with"]
