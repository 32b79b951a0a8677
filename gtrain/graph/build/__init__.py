"""Builds a `Graph` from what a reader found, and checks it on the way."""
