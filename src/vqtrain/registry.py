"""Classes by name, so that a package can add its own. A saved name is only looked up here, and imports nothing."""

import importlib
from collections.abc import Callable
from typing import Generic, TypeVar, cast

from vqtrain.errors import UsageError, did_you_mean, first_line

Base = TypeVar("Base")
Subclass = TypeVar("Subclass", bound=type)


class Registry(Generic[Base]):
    def __init__(self, base: type[Base], noun: str, flag: str) -> None:
        self._base = base
        self._noun = noun
        self._flag = flag
        self.classes: dict[str, type[Base]] = {}

    def register(self, name: str) -> Callable[[Subclass], Subclass]:
        """A class decorator."""

        def add(subclass: Subclass) -> Subclass:
            if not (isinstance(subclass, type) and issubclass(subclass, self._base)):
                raise UsageError(f"The {self._noun} '{name}' must be a subclass of vqtrain.{self._base.__name__}.")
            # The same module may register a name again, as a notebook does.
            if (owner := self.classes.get(name, subclass).__module__) != subclass.__module__:
                raise UsageError(f"{owner} has already registered the {self._noun} '{name}'. Choose another name.")
            self.classes[name] = subclass
            return cast(Subclass, subclass)

        return add

    def __getitem__(self, name: str) -> type[Base]:
        if name not in self.classes:
            raise UsageError(
                f"--{self._flag} names '{name}', but the known {self._noun}s are "
                f"{', '.join(self.classes)}.{did_you_mean(name, self.classes)} If it comes from a package, pass "
                "--discover_packages_path=MODULE. In Python, import that module first."
            )
        return self.classes[name]


def discover(module: str | None) -> None:
    """Import the module that the user named, which registers its classes."""
    try:
        if module:
            importlib.import_module(module)
    except (ImportError, TypeError) as error:
        raise UsageError(
            f"--discover_packages_path={module} cannot be imported: {first_line(error)}. Give a module's dotted name, "
            "and install it or put its folder on PYTHONPATH."
        ) from error
