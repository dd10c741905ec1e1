"""Decides when a share of bad or failed responses is too high. The time is passed in."""
