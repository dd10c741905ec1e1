"""Rewrites a bad response into one that the client can use. No I/O."""
