"""Errors, keys, limits, settings and statistics. Plain data and checks, with no state of a client."""
