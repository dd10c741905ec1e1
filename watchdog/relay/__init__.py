"""Moves bytes between client and engine, and reports what passed."""
