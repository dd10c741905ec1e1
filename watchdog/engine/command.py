"""Reads an engine's address and other options from its command line."""

import re
import shlex
from collections.abc import Sequence
from itertools import zip_longest
from urllib.parse import urlsplit

_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "[::1]", "": "127.0.0.1"}
_ROUTER_LAUNCHER = r"-m[ \t]*sglang_router\.launch_router\b|\b(?:smg|sglang-router)[ \t]+launch\b"
_ENGINE_COMMAND = re.compile(
    rf"""(?:-m[ \t]*sglang\.launch_server\b|\b(?:sglang|vllm)[ \t]+serve\b|{_ROUTER_LAUNCHER})
    (?:\\.|"(?:\\.|[^"\\])*"|'[^']*'|>&|&>|\$\([^)]*\)+|(?![ \t]+\#)[^;&|)\n"'\\])*+""",
    re.VERBOSE | re.DOTALL,
)
"""From the launcher to the first separator or comment that stands outside quotes."""
_VLLM_LAUNCHER = re.compile(r"\bvllm(?:[ \t]+serve|\.entrypoints)\b")


def engine_part(script: str) -> tuple[int, int] | None:
    """Where the engine's own command begins and ends in a shell script, if it is seen there.

    One in quotes may be a message, so it counts only if there is no other, as in `su -c '...'`.
    """
    found = list(_ENGINE_COMMAND.finditer(script))
    found = [each for each in found if not _ends_in_quotes(script[: each.start()])] or found
    return found[-1].span() if found else None


def _ends_in_quotes(script: str) -> bool:
    try:
        shlex.split(script, comments=True)
    except ValueError:
        return True
    return False


def option(command: Sequence[str], name: str) -> str | None:
    """The last value of `--name VALUE` or `--name=VALUE`, also inside `sh -c '...'`."""
    words: list[str] = []
    for word in command:
        words += _words_in(word) if re.search(rf"\s{name}", word) else [word]
    found = None
    for word, following in zip_longest(words, words[1:]):
        if word == name:
            found = following
        elif word.startswith(f"{name}="):
            found = word.partition("=")[2]
    return found


def _words_in(script: str) -> list[str]:
    begin, end = engine_part(script) or (0, len(script))
    words = shlex.shlex(script[begin:end].replace("\\\n", " "), posix=True, punctuation_chars=";&|")
    words.whitespace_split = True
    try:
        return list(words)
    except ValueError:
        return [script]


def is_vllm(command: Sequence[str]) -> bool:
    """Only its launcher shows that. The name alone may be that of a folder or an environment."""
    return _VLLM_LAUNCHER.search(" ".join(command)) is not None


def is_router(command: Sequence[str]) -> bool:
    return re.search(_ROUTER_LAUNCHER, " ".join(command)) is not None


def url_of(command: Sequence[str]) -> str:
    """Raises ValueError if the port is given in a way that cannot be read."""
    port = option(command, "--port") or ("8000" if is_vllm(command) else "30000")
    if not (port.isascii() and port.isdigit() and 0 < int(port) < 65536):
        raise ValueError(f"the engine's --port is {port!r}, which is no port")
    host = option(command, "--host") or ""
    host = _ANY_ADDRESS.get(host, f"[{host}]" if ":" in host and "[" not in host else host)
    return f"http://{host}:{port}"


def address_of(url: str) -> tuple[str, int]:
    parts = urlsplit(url)
    return parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
