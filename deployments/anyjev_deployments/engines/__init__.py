"""Engines turn token ids into label log-probabilities."""
