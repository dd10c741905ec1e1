"""The table of all tool-call formats, and the cheap tests for where one could begin."""

from .bracket_dialects import BRACKET_DIALECTS
from .tag_dialects import TAG_DIALECTS

DIALECTS = (*TAG_DIALECTS, *BRACKET_DIALECTS)
"""Where two patterns match at the same place, the earlier dialect wins."""

VERSIONS = (
    ("DSML of V4.1", r"｜DSML｜ (?:calls|invoke)", r"deepseek.?v4[._]?1(?!\d)"),
    ("DSML of V4", r"｜DSML｜tool_calls", r"deepseek.?v4"),
    ("DSML of V3.2", r"｜DSML｜function_calls", r"deepseek.?v3[._]?2"),
    ("tokens of DeepSeek V3", r"｜tool▁call", r"deepseek.?(?:v3|r1)"),
)
"""For each DeepSeek version: a label, markup unique to it, and a pattern for its model names."""

TEXT_STARTS = (" ", "t", "a", "{", "[")
"""Where they begin a text, these may begin `RECIPIENT`, `STRIPPED_OPEN` or a bare dialect."""
MARKUP_STARTS = "<|[]=｜‖◁"
"""Anywhere else, markup can begin only at one of these characters."""
CANDIDATE = r"<[^\s\d=<>-]|< [|｜‖│/cipD]|< ?\Z|[|｜‖](?:[|｜‖D]|\Z)|\[(?:[TIe/]|\Z)|\](?:<|\Z)"
CANDIDATE += r"|=(?<![^o]=)(?<![^t]o=)(?:f|\Z)|◁"
"""A cheap test for where a signature could begin. Most text never reaches the full patterns."""
