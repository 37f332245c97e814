"""Compares a provider's books with the store."""
