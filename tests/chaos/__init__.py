"""The order app under every fault at once: python -m tests.chaos"""
