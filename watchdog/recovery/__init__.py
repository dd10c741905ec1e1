"""Restarts failed engines: `policy` decides when, and one of the `restarters` does it."""
