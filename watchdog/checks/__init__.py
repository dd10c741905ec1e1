"""Decides what is wrong with an engine: its health, its cache, its pace and its rates."""
