"""Benchmarks. Each figure is a ratio or a time from one run: `python -m benchmarks`."""
