"""The router's HTTP face."""
