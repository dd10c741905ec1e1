"""Continues a stream that the engine did not finish, so that the client sees one response."""
