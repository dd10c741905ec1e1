"""The ways to restart an engine, one in each module."""
