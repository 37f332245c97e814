"""Runs one attempt from the rules, the store and the user's functions. Knows no Temporal worker."""
