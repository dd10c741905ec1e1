"""Decides whether an engine that serves also fails or crawls. No I/O; the time is passed in."""
