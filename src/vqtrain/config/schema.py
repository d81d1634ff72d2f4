"""How a flag is declared, and the flat view of a config that flags, help and comparisons share."""

import copy
import dataclasses
import functools
import math
import operator
from dataclasses import dataclass
from typing import Any, Self, TypeVar, cast

from vqtrain.errors import UnknownSetting, UsageError, did_you_mean

T = TypeVar("T")

Settings = dict[str, Any]
"""Values by dotted flag name, such as `{"policy.dropout": 0.1}`."""

_LARGEST_NUMBER = 2**53
_BOUNDS = {"at_least": operator.ge, "above": operator.gt, "below": operator.lt, "at_most": operator.le}


def flag(default: T, help: str, is_architecture: bool = False, is_derived: bool = False, **bounds: float) -> T:
    """Declare a field. `bounds` are `at_least`, `above`, `below` and `at_most`. A run may set a derived one."""
    metadata = {"help": help, "bounds": bounds, "is_architecture": is_architecture, "is_derived": is_derived}
    return dataclasses.field(default_factory=lambda: copy.copy(default), metadata=metadata)


def architecture(default: T, help: str, is_derived: bool = False, **bounds: float) -> T:
    """Declare a field that trained weights depend on, so that a resume or a fine-tune cannot change it."""
    return flag(default, help, True, is_derived, **bounds)


class Group:
    """The base of every config dataclass. It refuses unknown fields, and remembers which ones were given.

    Only those override a saved run or policy, so `steps=10_000` differs from leaving `steps` at that default.
    """

    __slots__ = ("_given",)  # A slot, so that `vars` shows only settings.
    _given: frozenset[str]

    def __new__(cls, *values: Any, **named: Any) -> Self:
        group = super().__new__(cls)
        group._given = frozenset([*list(_hints(cls))[: len(values)], *named])
        return group

    def __repr__(self) -> str:
        """A derived setting that was not given shows no value, since the run will choose its own."""
        config_class: type = type(self)
        flags = flags_of(config_class)
        shown = []
        for name in _hints(type(self)):
            value = getattr(self, name)
            is_unset = name in flags and flags[name].is_derived and name not in self._given
            shown.append(f"{name}=<derived>" if is_unset else f"{name}={value!r}")
        return f"{type(self).__name__}({', '.join(shown)})"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_given":
            return super().__setattr__(name, value)
        hints = _hints(type(self))
        if name not in hints:
            raise UnknownSetting(f"{type(self).__name__} has no setting '{name}'.{did_you_mean(name, hints)}")
        if _is_group(hints[name]) and not isinstance(value, hints[name]):
            if not isinstance(value, dict):
                raise UsageError(f"{name} is a group of settings. Give it a dict or a {hints[name].__name__}.")
            members = value
            value = hints[name]()
            for member in members.items():
                setattr(value, *member)
        # The first assignment is the constructor's, which also assigns the defaults.
        if name in vars(self):
            self._given |= {name}
        super().__setattr__(name, value)


def _is_group(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, Group)


def _hints(config_class: type) -> dict[str, Any]:
    return {field.name: field.type for field in dataclasses.fields(config_class)}


@dataclass(frozen=True)
class Flag:
    name: str
    type: Any
    default: Any
    help: str
    bounds: dict[str, float]
    is_architecture: bool
    is_derived: bool = False


@functools.cache
def flags_of(config_class: type, prefix: str = "") -> dict[str, Flag]:
    flags: dict[str, Flag] = {}
    for field in dataclasses.fields(config_class):
        name = prefix + field.name
        hint = cast(Any, field.type)
        if _is_group(hint):
            flags |= flags_of(hint, f"{name}.")
        elif callable(field.default_factory):
            flags[name] = Flag(name, hint, field.default_factory(), **field.metadata)
    return flags


def settings_of(config: Any, prefix: str = "") -> Settings:
    return {prefix + name: operator.attrgetter(name)(config) for name in flags_of(config.__class__)}


def given_settings(config: Any) -> Settings:
    """The settings that were assigned, and any list or mapping that was changed in place."""

    def was_assigned(name: str) -> bool:
        *groups, leaf = name.split(".")
        return leaf in functools.reduce(getattr, groups, config)._given

    flags = flags_of(config.__class__)
    return {
        name: value for name, value in settings_of(config).items() if was_assigned(name) or value != flags[name].default
    }


def under(group: str, settings: Settings) -> Settings:
    return {name.removeprefix(f"{group}."): value for name, value in settings.items() if name.startswith(f"{group}.")}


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
                raise UsageError(f"--{name} must be a finite number that is not extremely large, but is {value}.")
            for kind, bound in flags[name].bounds.items():
                if not _BOUNDS[kind](number, bound):
                    raise UsageError(f"--{name} must be {kind.replace('_', ' ')} {bound}, but is {value}.")
