"""Guarded activities and webhook sources for particular providers."""
