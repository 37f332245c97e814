"""Guarded activities for particular providers. Each needs the extra of its name."""
