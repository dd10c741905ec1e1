"""Reads an engine's address and other options from its command line."""

import re
import shlex
from collections.abc import Sequence
from urllib.parse import urlsplit

_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "[::1]", "": "127.0.0.1"}


def option(command: Sequence[str], name: str) -> str | None:
    """The last value of `--name VALUE` or `--name=VALUE`, also inside `sh -c '...'`."""
    words: list[str] = []
    for word in command:
        try:
            words += shlex.split(word.replace("\\\n", " ")) if f" {name}" in word else [word]
        except ValueError:
            words.append(word)
    found = None
    for word, following in zip(words, [*words[1:], None], strict=True):
        if word == name:
            found = following
        elif word.startswith(f"{name}="):
            found = word.partition("=")[2]
    return found


def url_of(command: Sequence[str]) -> str:
    """Raises ValueError if the port is given in a way that cannot be read."""
    is_vllm = any(re.search(r"\bvllm\b", word) for word in command[:3])
    port = option(command, "--port") or ("8000" if is_vllm else "30000")
    if not (port.isascii() and port.isdigit() and 0 < int(port) < 65536):
        raise ValueError(f"the engine's --port is {port!r}, which is no port")
    host = option(command, "--host") or ""
    host = _ANY_ADDRESS.get(host, f"[{host}]" if ":" in host and "[" not in host else host)
    return f"http://{host}:{port}"


def address_of(url: str) -> tuple[str, int]:
    parts = urlsplit(url)
    return parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
