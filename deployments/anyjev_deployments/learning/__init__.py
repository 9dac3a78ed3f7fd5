"""Calibration from live traffic, off the path of requests."""
