"""The building blocks of every package's settings type."""

import os
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    SecretStr,
    ValidationInfo,
    field_validator,
)

from .durations import parse_duration


class Section(BaseModel):
    """A group of settings. A field's docstring is its entry in the configuration reference."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, hide_input_in_errors=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _ignore_case_of_choices(cls, value: object, info: ValidationInfo) -> object:
        """Read `Repair` as `repair` in every setting whose values are a fixed set of choices."""
        types = types_in(cls.model_fields[str(info.field_name)].annotation)
        return _lower(value) if any(issubclass(found, Enum) for found in types) else value


def types_in(annotation: Any) -> Iterator[type]:
    """The classes in an annotation such as `tuple[X, ...] | None`. A `Literal` counts as `Enum`."""
    if get_origin(annotation) is Literal:
        yield Enum
    elif arguments := get_args(annotation):
        for argument in arguments:
            yield from types_in(argument)
    elif isinstance(annotation, type):
        yield annotation


def _lower(value: object) -> object:
    match value:
        case list() | tuple():
            return [_lower(item) for item in value]
        case dict():
            return {_lower(key): _lower(item) for key, item in value.items()}
    return value.strip().lower() if isinstance(value, str) else value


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


def _check_secret_url(url: SecretStr) -> SecretStr:
    return SecretStr(check_url(url.get_secret_value()))


SecretUrl = Annotated[Secret, AfterValidator(_check_secret_url)]
"""A URL that is treated as a secret, since a webhook's URL is often its only credential."""
PositiveDuration = Annotated[Duration, Field(gt=0)]


def _parse_share(value: object) -> object:
    if isinstance(value, str) and value.strip().endswith("%"):
        try:
            return float(value.strip()[:-1]) / 100
        except ValueError:
            raise ValueError(f"{value!r} is not a share; write it like 2% or 0.02") from None
    return value


def _check_share(share: float) -> float:
    if not 0 < share < 1:
        raise ValueError("a share lies between 0 and 1; write it like 2% or 0.02")
    return share


Share = Annotated[float, BeforeValidator(_parse_share), AfterValidator(_check_share)]
