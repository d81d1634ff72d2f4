"""From text to typed values.

The declared type decides how text is read. YAML alone would make `no` a boolean and `007` a number.
"""

import datetime
import math
import os
import reprlib
import types
import typing
from collections.abc import Hashable
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

import yaml

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", Path: "a path"}
_MAX_DEPTH = 20


class _TextLoader(yaml.BaseLoader):
    """Keeps every scalar as text, and refuses tags, aliases and repeated keys."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        if isinstance(event, yaml.AliasEvent) or event.tag:
            raise ValueError(f"line {event.start_mark.line + 1} has a YAML tag or alias; write the value out")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Hashable, Any]:
        without_repeats([(str(key.value), None) for key, _ in node.value])
        return super().construct_mapping(node, deep)


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key '{key}' is given twice; keep one")
        mapping[key] = value
    return mapping


def load_yaml(text: str | bytes) -> Any:
    try:
        return yaml.load(text, Loader=_TextLoader)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).replace('in "<byte string>", ', "at ").split())) from error


def _options(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def describe(hint: Any) -> str:
    """What a type takes, in words."""
    origin = typing.get_origin(hint)
    args = typing.get_args(hint)
    if origin is Literal:
        return " or ".join(args)
    if len(_options(hint)) > 1:
        return ", or ".join(map(describe, args))
    if origin in (list, tuple):
        return f"a {'list' if origin is list else 'pair'} like [a, b], each {describe(args[0])}"
    if origin is dict:
        limits = f", of numbers, text, true, false and null in up to {_MAX_DEPTH} levels (quote a date)"
        mapping = "a mapping like '{a: b}'"
        return mapping + limits if args[1] is Any else mapping
    return _NAMES.get(hint, "null")


def coerce(hint: Any, value: Any) -> Any:
    """`value`, as text or already typed, as the type `hint`. Raises ValueError if it is not one."""
    options = _options(hint)
    if value is None or value in ("null", "None", "~"):
        if types.NoneType in options:
            return None
    else:
        # Try literals first. Text without brackets is a list only if it can be nothing else.
        plain = isinstance(value, str) and not value.startswith("[")
        for option in sorted(
            options, key=lambda o: (not str(o).startswith("typing.Literal"), plain and o not in _NAMES)
        ):
            try:
                return _coerce_one(option, value)
            except (ValueError, TypeError, KeyError, ArithmeticError, RecursionError):
                continue
    raise ValueError(f"takes {describe(hint)}, not {reprlib.repr(value)}")


def _coerce_one(hint: Any, value: Any) -> Any:
    origin = typing.get_origin(hint)
    args = typing.get_args(hint)
    if origin is Literal:
        return {word.lower(): word for word in args}["no" if value is False else str(value).lower()]
    if origin in (list, tuple):
        if isinstance(value, str) and value:
            value = load_yaml(value if value.startswith("[") else f"[{value.strip('()')}]")
        if isinstance(value, list | tuple | range):
            hints = args if origin is tuple else args * len(value)
            return origin(coerce(item_hint, item) for item_hint, item in zip(hints, value, strict=True))
    elif origin is dict:
        mapping = load_yaml(value) if isinstance(value, str) else value
        if isinstance(mapping, dict):
            return {str(key): _guess(v) if args[1] is Any else coerce(args[1], v) for key, v in mapping.items()}
    elif hint is bool:
        return _BOOLEANS[str(value).lower()]
    elif hint in (int, float) and not isinstance(value, bool):
        number = Decimal(str(value))
        if math.isfinite(number) and (hint is float or number == int(number)):
            return hint(number)
    elif hint in (str, Path) and isinstance(value, str | Path | int) and value != "" and "\0" not in str(value):
        return Path(os.path.expanduser(str(value))) if hint is Path else str(value)
    raise ValueError(value)


def _guess(value: Any, depth: int = 0) -> Any:
    """With no declared type, read numbers, true, false and null, and leave other text alone."""
    if depth > _MAX_DEPTH or isinstance(value, datetime.date | datetime.time):
        raise ValueError("train_config.json could not hold it")
    if isinstance(value, dict):
        return {key: _guess(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_guess(item, depth + 1) for item in value]
    for read in (int, float, {"true": True, "false": False, "null": None}.__getitem__):
        try:
            return read(value) if isinstance(value, str) else value
        except (ValueError, KeyError):
            continue
    return value
