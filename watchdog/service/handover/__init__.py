"""Replaces the serving process, after a crash or for an upgrade. Sockets and the engine stay."""
