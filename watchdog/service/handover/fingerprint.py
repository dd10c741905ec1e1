"""Tells whether two processes run the same code, and with the same settings."""

import hashlib
from pathlib import Path

from pydantic import BaseModel, SecretStr

from ..config.model import Config


def _digest_of_package() -> str:
    digest, package = hashlib.sha256(), Path(__file__).parents[2]
    for path in sorted(package.rglob("*")):
        name = path.relative_to(package)
        if "__pycache__" not in name.parts and path.is_file():
            digest.update(f"{name}\0".encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


CODE = _digest_of_package()
"""Read now, because installing another version changes the files while this one runs."""


def settings_of(config: Config) -> dict[str, str]:
    """A digest for each key at the top level, since the values may be secrets."""
    return {key: hashlib.sha256(repr(_plain(value)).encode()).hexdigest() for key, value in config}


def _plain(value: object) -> object:
    match value:
        case SecretStr():
            return value.get_secret_value()
        case BaseModel():
            return _plain(dict(value))
        case dict():
            return sorted((str(key), _plain(each)) for key, each in value.items())
        case set() | frozenset():
            return sorted(map(str, value))
        case list() | tuple():
            return list(map(_plain, value))
    return value
