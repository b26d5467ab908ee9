"""Parsing the nested tables of a TOML or JSON file into frozen dataclasses."""

import dataclasses
import difflib
import sys
import types
import typing
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Annotated, Any, Literal

from cutline.errors import CutlineError

_TYPE_NAMES = {int: "an integer", float: "a number", bool: "true or false", dict: "a table", str: "a string"}


def parse_config[T](config_class: type[T], table: Mapping[str, Any], source: str, key_prefix: str = "") -> T:
    """Build `config_class` from `table`. Errors name `source` and the key, with `key_prefix` prepended.

    A field is a nested config or any type that msgspec converts. A tuple field also accepts a single item. For a union
    of configs, the function under `choose` in the field's metadata returns the class for a table.
    """
    hints = typing.get_type_hints(config_class)
    fields = {field.name: field for field in dataclasses.fields(typing.cast(Any, config_class))}
    values = {}
    for key, value in table.items():
        if key not in fields:
            given_key = f"{key}.{next(iter(value))}" if isinstance(value, Mapping) and value else key
            keys = [key_prefix + name for name in _list_keys(config_class)]
            nested_keys = [name for name in keys if name.endswith(f".{given_key}")]
            nearest = (nested_keys or difflib.get_close_matches(key_prefix + given_key, keys, 1, 0))[0]
            raise CutlineError(f"{source}: there is no setting {key_prefix}{given_key}. The nearest is {nearest}.")
        dotted_key, member_types = key_prefix + key, _get_union_members(hints[key])
        if isinstance(value, Mapping) and "choose" in fields[key].metadata:
            with _prefix_errors(f"{source}: {dotted_key}."):
                selected_class = fields[key].metadata["choose"](value)
            union_keys = set(chain(*map(_list_keys, member_types)))
            if foreign_keys := sorted((value.keys() & union_keys) - set(_list_keys(selected_class))):
                raise CutlineError(f"{source}: {dotted_key}.{foreign_keys[0]} is for another {dotted_key}.kind.")
            member_types = (selected_class,)
        is_none = value is None and types.NoneType in member_types
        values[key] = None if is_none else _convert_value(member_types[0], value, source, dotted_key)
    with _prefix_errors(f"{source}: {key_prefix}"):
        return config_class(**values)


def flatten_config(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of the nested `table` with its dotted key."""
    for key, value in table.items():
        yield from flatten_config(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(prefix + key, value)]


@contextmanager
def _prefix_errors(prefix: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise CutlineError(f"{prefix}{error}.") from None


def _convert_value(hint: Any, value: Any, source: str, key: str) -> Any:
    import msgspec  # Commands that parse no config skip this import.

    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if dataclasses.is_dataclass(hint):
        if isinstance(value, Mapping):
            return parse_config(typing.cast(type, hint), value, source, f"{key}.")
        raise CutlineError(f"{source}: {key} is a table with the keys {', '.join(_list_keys(hint))}.")
    if origin is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        if dataclasses.is_dataclass(arguments[0]) and not all(isinstance(item, Mapping) for item in items):
            raise CutlineError(
                f"{source}: {key} is a list of tables with the keys {', '.join(_list_keys(arguments[0]))}."
            )
        return tuple(_convert_value(arguments[0], item, source, key) for item in items)
    finite_float = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
    try:
        return msgspec.convert(value, finite_float if hint is float else hint)
    except msgspec.ValidationError:
        name = f"one of {', '.join(arguments)}" if origin is Literal else _TYPE_NAMES.get(origin or hint, hint)
        raise CutlineError(f"{source}: {key} must be {name}, not {value!r}.") from None


def _get_union_members(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in (types.UnionType, typing.Union) else (hint,)


def _list_keys(config_class: Any) -> list[str]:
    hints, keys = typing.get_type_hints(config_class), []
    for field in dataclasses.fields(config_class):
        nested_classes = filter(dataclasses.is_dataclass, _get_union_members(hints[field.name]))
        keys += [f"{field.name}.{key}" for cls in nested_classes for key in _list_keys(cls)] or [field.name]
    return list(dict.fromkeys(keys))
