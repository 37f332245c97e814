"""Stores written by commit 0c9e05e, and what that commit showed of them. Never edit the data."""
