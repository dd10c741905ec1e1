"""The building blocks of every package's settings type."""

import math
import os
import re
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ByteSize, ConfigDict, SecretStr

_SECONDS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}
_NUMBER = r"(?:[0-9]{1,12}(?:\.[0-9]{0,12})?|\.[0-9]{1,12})"
_PART = re.compile(rf"({_NUMBER}) *(ms|s|m|h|d) *")


class Section(BaseModel):
    """A group of settings. A field's docstring is its entry in the configuration reference."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, hide_input_in_errors=True
    )


def parse_duration(value: object) -> float:
    """Read `250ms`, `20s`, `1h30m` or a bare number as seconds."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        if 0 <= value < math.inf:
            return float(value)
    elif isinstance(value, str):
        text = value.strip().lower()
        if re.fullmatch(_NUMBER, text):
            return float(text)
        if text and not _PART.sub("", text):
            return sum(float(number) * _SECONDS[unit] for number, unit in _PART.findall(text))
    raise ValueError(f"{value!r} is not a duration; write it like 500ms, 20s, 5m or 1h30m")


def format_duration(seconds: float) -> str:
    """Write seconds as `parse_duration` reads them, in the largest unit that divides them."""
    for unit in "dhm":
        if seconds >= _SECONDS[unit] and seconds % _SECONDS[unit] == 0:
            return f"{seconds / _SECONDS[unit]:.0f}{unit}"
    return f"{seconds:.12g}s"


def read_secret(value: object) -> object:
    """Resolve `{file: PATH}` and `{env: NAME}`; anything else is the secret itself."""
    match value:
        case {"file": str(path), **rest} if not rest:
            try:
                value = Path(path).expanduser().read_text(encoding="utf-8-sig")
            except OSError as error:
                raise ValueError(f"cannot read {path}: {error.strerror}") from None
            except UnicodeError:
                raise ValueError(f"{path} is not UTF-8 text") from None
        case {"env": str(name), **rest} if not rest:
            if name not in os.environ:
                raise ValueError(f"the environment variable {name} is not set")
            value = os.environ[name]
        case dict():
            raise ValueError("give the secret itself, {file: PATH} or {env: NAME}")
        case int() if not isinstance(value, bool):
            value = str(value)
    if isinstance(value, str):
        value = value.strip()
        if not value:
            raise ValueError("the secret is empty")
        if not value.isprintable():
            raise ValueError("the secret holds a line break or a control character")
    return value


def check_url(url: str) -> str:
    """Accept an http or https URL. The error never repeats it, since it may hold a secret."""
    try:
        parts = urlsplit(url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise ValueError("not an http or https URL; write it like http://127.0.0.1:30000")
    return url.strip()


Duration = Annotated[float, BeforeValidator(parse_duration)]
Size = ByteSize
Secret = Annotated[SecretStr, BeforeValidator(read_secret)]
Url = Annotated[str, AfterValidator(check_url)]
