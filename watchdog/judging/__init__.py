"""Joins `wire` and `inspection`: response bytes in, a judgement or a repair out. No I/O."""
