"""Sends requests to an engine and judges the answers, for `replay`, `bisect` and `doctor`."""
