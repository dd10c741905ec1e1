"""Gathers facts about an engine from its HTTP server, processes and log."""
