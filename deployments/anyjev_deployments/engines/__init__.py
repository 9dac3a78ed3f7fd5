"""Engines turn shards into label log-probabilities."""
