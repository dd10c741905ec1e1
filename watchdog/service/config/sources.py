"""Builds the `Config`. Flags override the environment, which overrides the file."""

import difflib
import os
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from ...common.errors import UserError
from ...common.setting_types import types_in
from ...common.tls import TlsSettings
from ...engine.command import address_of, is_router, option, url_of
from ...engine.node import Node, with_port
from ...engine.roles import Role
from .layers import Key, Layer, from_environment, from_file, merge
from .model import DEFAULT_LISTEN, Config, EngineConfig
from .taken_port import CHOSEN_ADMIN_PORT, CHOSEN_ENGINE_PORT, node_in, take_port
from .variables import PREFIX, is_service_link, misspelling

SHORTHANDS = {
    "restart_command": ("restart", "command"),
    "wedged_after": ("health", "wedged_after"),
    "restart_after": ("recovery", "restart_after"),
    "keep_prompts": ("captures", "keep_prompts"),
}
_TOP_LEVEL = {*Config.model_fields, *EngineConfig.model_fields, *SHORTHANDS}
_PASSED_ON = {PREFIX + name for name in ("HANDOVER_FD", CHOSEN_ADMIN_PORT, CHOSEN_ENGINE_PORT)}
"""The variables that an upgrade passes on. No user sets them, so none is suggested."""


@dataclass(frozen=True, slots=True)
class Sources:
    """Where a running watchdog's settings come from, at its start and at each reload."""

    path: Path | None
    flags: Mapping[str, object]
    command: tuple[str, ...] = ()
    """The command that starts the engine. Only `run` has one."""
    takes_port: bool = False

    @property
    def node(self) -> Node | None:
        """The engine's place among its hosts, if the watchdog has taken its port."""
        return node_in(self.command) if self.takes_port else None

    def engine_command(self, config: Config) -> tuple[str, ...]:
        if not self.takes_port:
            return self.command
        return with_port(self.command, address_of(config.engines[0].upstream or "")[1])

    def load(self) -> Config:
        check_variables(self.path)
        config = load_config(self.path, self.flags)
        config.tls.check_files()
        if self.command:
            if len(config.engines) > 1:
                raise UserError("run starts one engine; watch several with serve")
            config = take_port(config, self.command) if self.takes_port else config
            config = self._with_command(config)
        for engine in config.engines:
            if engine.upstream is None:
                raise UserError(f"the engine {engine.name} has no URL: give --upstream")
        return config

    def _with_command(self, config: Config) -> Config:
        (engine,) = config.engines
        key = engine.api_key.get_secret_value() if engine.api_key else None
        try:
            found = {
                "upstream": engine.upstream or url_of(self.command),
                "api_key": key or option(self.command, "--api-key"),
            }
            checked = EngineConfig.model_validate(found | {"listen": engine.listen})
        except ValidationError as failure:
            raise UserError(failure.errors()[0]["msg"].removeprefix("Value error, ")) from None
        except ValueError as error:
            raise UserError(f"{error}; give --upstream") from None
        role = Role.ROUTER if is_router(self.command) else engine.role
        update = {"upstream": checked.upstream, "api_key": checked.api_key, "role": role}
        return config.model_copy(update={"engines": (engine.model_copy(update=update),)})


def load_config(path: Path | None, flags: Mapping[str, object] | None = None) -> Config:
    """`flags` maps top-level keys to values; None means that the flag was not given."""
    given = Layer()
    for name, value in (flags or {}).items():
        if value is not None:
            given.put((name,), value, f"--{name.replace('_', '-')}")
    file = from_file(path) if path else Layer()
    layers = [_expand_shorthands(layer) for layer in (file, _environment(), given)]
    return _validate(merge(layers, _is_mapping))


def load_admin(path: Path | None, flag: str | None) -> Config:
    """Only what leads to a running watchdog. Its other secrets need not be readable."""
    flags = Layer()
    if flag is not None:
        flags.put(("admin",), flag, "--admin")
    return _load_only(("admin", "admin_token", "state_dir", "tls"), path, flags)


def load_tls(path: Path | None) -> TlsSettings:
    """For `worker`, which has no other settings."""
    check_variables(path)
    return _load_only(("tls",), path, Layer()).tls


def _load_only(keys: tuple[str, ...], path: Path | None, flags: Layer) -> Config:
    layer = merge([from_file(path) if path else Layer(), _environment(), flags], _is_mapping)
    layer.values = {key: value for key, value in layer.values.items() if key in keys}
    return _validate(layer)


def check_variables(path: Path | None) -> None:
    """Refuse a variable that would set nothing, since its author believes that it does."""
    layers = [_environment(), *([from_file(path)] if path else [])]
    known = _PASSED_ON.union(*(_secrets_named(layer.values) for layer in layers))
    settings = {"__".join(key).upper(): field for key, field in _settings_below(())}
    names = [*settings, *map(str.upper, SHORTHANDS), "CONFIG"]
    mappings = [name for name in settings if typing.get_origin(settings[name].annotation) is dict]
    others = {name: text for name, text in os.environ.items() if name not in known}
    if problem := misspelling(others, names, mappings):
        raise UserError(problem)


def _environment() -> Layer:
    given = {name: text for name, text in os.environ.items() if not is_service_link(name, text)}
    layer = from_environment(given, PREFIX)
    layer.values = {name: value for name, value in layer.values.items() if name in _TOP_LEVEL}
    return layer


def _secrets_named(value: object) -> Iterator[str]:
    """The variables that secrets are read from, which may have any name."""
    match value:
        case {"env": str(name), **rest} if not rest:
            yield name
        case dict() | list():
            for inner in value.values() if isinstance(value, dict) else value:
                yield from _secrets_named(inner)


def _settings_below(section: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], FieldInfo]]:
    for name, field in _fields_at(section).items():
        yield (key := (*section, name)), field
        if _is_mapping(key) and typing.get_origin(field.annotation) is not tuple:
            yield from _settings_below(key)


def _expand_shorthands(layer: Layer) -> Layer:
    for short, key in SHORTHANDS.items():
        if short in layer.values:
            layer.put(key, layer.values.pop(short), layer.origin((short,)) or short)
    return layer


def _gather_engines(layer: Layer) -> bool:
    """Move the top-level engine keys into `engines`. True if they were the only engine."""
    values = layer.values
    own = {name: values.pop(name) for name in EngineConfig.model_fields if name in values}
    if "engines" not in values:
        values["engines"] = [{"listen": DEFAULT_LISTEN, **own}]
        return True
    for name in sorted(own.keys() - {"api_key"}):
        origin = next((at for key, at in layer.origins.items() if key[0] == name), name)
        raise UserError(f"{origin}: with a list of engines, {name} belongs in each engine's entry")
    if isinstance(values["engines"], list):
        values["engines"] = [own | e if isinstance(e, dict) else e for e in values["engines"]]
    return False


def _validate(layer: Layer) -> Config:
    single = _gather_engines(layer)
    try:
        return Config.model_validate(layer.values)
    except ValidationError as failure:
        # A misspelt key also makes the right one missing, so report the misspelling first.
        error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        raise UserError(_format_error(error, layer, single)) from None


def _format_error(error: ErrorDetails, layer: Layer, single: bool) -> str:
    key: Key = error["loc"]
    problem = error["msg"].removeprefix("Value error, ")
    problem = problem[:1].lower() + problem[1:]
    if error["type"] == "extra_forbidden":
        known = _TOP_LEVEL if len(key) == 1 else _fields_at(key[:-1])
        close = difflib.get_close_matches(str(key[-1]), known, 1)
        problem = "unknown key" + (f"; did you mean {close[0]}?" if close else "")
    elif error["type"] in ("model_type", "dict_type"):
        problem = "expected keys and values below it"
    elif error["type"] == "string_pattern_mismatch":
        problem = f"it is too long, or has a character that is not allowed; {problem}"
    elif error["type"] == "tuple_type":
        problem = "expected a list"
    if single and key[:2] == ("engines", 0):
        key = key[2:]
    origin = layer.origin(key)
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).lstrip(".")
    parts = (origin, "" if origin and origin.startswith("--") else name, problem)
    return " ".join(": ".join(part for part in parts if part).split())


def _is_mapping(key: Key) -> bool:
    """Whether the setting's type is a section or a dictionary."""
    if not key:
        return True
    field = _fields_at(key[:-1]).get(str(key[-1]))
    annotation = field.annotation if field else None
    return typing.get_origin(annotation) is dict or any(sections_in(annotation))


def _fields_at(section: Key) -> dict[str, FieldInfo]:
    """The settings of a section. The top level also takes those of a single engine."""
    fields = Config.model_fields | EngineConfig.model_fields
    for name in section:
        if isinstance(name, str):
            model = next(sections_in(fields[name].annotation), None) if name in fields else None
            fields = model.model_fields if model else {}
    return fields


def sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    """The settings types inside an annotation such as `tuple[X, ...] | None`."""
    return (found for found in types_in(annotation) if issubclass(found, BaseModel))
