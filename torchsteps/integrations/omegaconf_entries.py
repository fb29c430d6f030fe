"""The entries of an OmegaConf config as they are written, each under its dotted name."""

import sys
from typing import Any


def is_class(cls: type) -> bool:
    return issubclass(cls, getattr(sys.modules.get("omegaconf"), "Container", ()))


def unresolved(config: Any) -> Any:
    """As Python's lists and dicts. An interpolation stays text, so no resolver runs."""
    return sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=False)


def create(contents: Any) -> Any:
    return sys.modules["omegaconf"].OmegaConf.create(contents)


def entries(config: Any) -> dict[tuple[Any, ...], Any]:
    """By the keys that lead to them. A list is one entry."""
    found = {}
    pending = [((), unresolved(config))]
    for keys, value in pending:
        if isinstance(value, dict) and (value or not keys):
            pending += [((*keys, key), item) for key, item in value.items()]  # type: ignore[misc]
        else:
            found[keys] = _frozen(value)
    return found


def _frozen(value: Any) -> Any:
    """As tuples, which are equal if their items are. A config holds no tuples itself."""
    if isinstance(value, dict):
        return "dict", *((key, _frozen(item)) for key, item in value.items())
    return ("list", *map(_frozen, value)) if isinstance(value, list) else value


def _thawed(value: Any) -> Any:
    if not isinstance(value, tuple):
        return value
    return {key: _thawed(item) for key, item in value[1:]} if value[0] == "dict" else list(map(_thawed, value[1:]))


def put(config: Any, keys: tuple[Any, ...], value: Any, remove: bool) -> None:
    """Also in a config that is read-only, or closed to new keys."""
    library = sys.modules["omegaconf"]
    with library.read_write(config), library.open_dict(config):
        if not keys:
            config.clear()
            config.extend(_thawed(value))
            return
        key, *rest = keys
        if rest and remove and key not in config:
            return
        if rest:
            if not is_class(type(config.get(key))):
                config[key] = {}
            put(config[key], tuple(rest), value, remove)
        elif remove:
            config.pop(key, None)
        else:
            config[key] = _thawed(value)
