"""Checks the tool calls that an engine delivered: their names, arguments and schemas."""
