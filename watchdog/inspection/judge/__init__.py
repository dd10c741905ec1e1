"""Joins `wire` and `inspection`: turns the bytes of a response into a judgement. No I/O."""
