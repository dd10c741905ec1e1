"""Spike detection, the store, and paging."""
