"""Reaching a cluster from Python."""
