"""How a flag is declared, and the flat view of a config that flags, help and comparisons share."""

import copy
import dataclasses
import functools
import math
import operator
import typing
from dataclasses import dataclass
from typing import Any, TypeVar

from vqtrain.errors import UsageError

T = TypeVar("T")

Settings = dict[str, Any]
"""Values by dotted flag name, such as `{"policy.dropout": 0.1}`."""

_LARGEST_NUMBER = 2**53
_BOUNDS = {"at_least": operator.ge, "above": operator.gt, "below": operator.lt, "at_most": operator.le}


def flag(default: T, help: str, **bounds: float) -> T:
    """Declare a field with its help text. `bounds` are `at_least`, `above`, `below` and `at_most`."""
    return dataclasses.field(default_factory=lambda: copy.copy(default), metadata={"help": help, "bounds": bounds})


@dataclass(frozen=True)
class Flag:
    name: str
    type: Any
    default: Any
    help: str
    bounds: dict[str, float]


@functools.cache
def flags_of(config_class: type, prefix: str = "") -> dict[str, Flag]:
    flags: dict[str, Flag] = {}
    hints = typing.get_type_hints(config_class)
    for field in dataclasses.fields(config_class):
        name, hint = prefix + field.name, hints[field.name]
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            flags |= flags_of(hint, f"{name}.")
        elif callable(field.default_factory):
            flags[name] = Flag(name, hint, field.default_factory(), field.metadata["help"], field.metadata["bounds"])
    return flags


def settings_of(config: Any, prefix: str = "") -> Settings:
    return {prefix + name: operator.attrgetter(name)(config) for name in flags_of(config.__class__)}


def nest(settings: Settings) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, value in settings.items():
        *groups, leaf = name.split(".")
        functools.reduce(lambda node, group: node.setdefault(group, {}), groups, tree)[leaf] = value
    return tree


def check_bounds(config: Any, prefix: str = "") -> None:
    flags = flags_of(config.__class__, prefix)
    for name, value in settings_of(config, prefix).items():
        for number in value if isinstance(value, list | tuple) else [value]:
            if not isinstance(number, int | float):
                continue
            if abs(number) > _LARGEST_NUMBER or math.isnan(number):
                raise UsageError(f"--{name} must be a finite number of a sensible size, but is {value}.")
            for kind, bound in flags[name].bounds.items():
                if not _BOUNDS[kind](number, bound):
                    raise UsageError(f"--{name} must be {kind.replace('_', ' ')} {bound}, but is {value}.")
