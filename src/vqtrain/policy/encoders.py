"""The camera encoders by name. A name is only ever looked up here, so a saved policy can import nothing."""

import importlib
from collections.abc import Callable
from typing import TypeVar

from vqtrain.errors import UsageError, did_you_mean, first_line
from vqtrain.policy.encoder import Encoder
from vqtrain.policy.frozen import FrozenEncoder
from vqtrain.policy.vision import ForegroundEncoder, TrainedEncoder

Kind = TypeVar("Kind", bound=type[Encoder])

_ENCODERS: dict[str, type[Encoder]] = {}


def register_encoder(name: str) -> Callable[[Kind], Kind]:
    """A decorator, after which `--policy.vision_backbone=NAME` chooses that subclass of `Encoder`."""

    def register(kind: Kind) -> Kind:
        if not (isinstance(kind, type) and issubclass(kind, Encoder)):
            raise UsageError(f"The encoder '{name}' must be a subclass of vqtrain.Encoder.")
        # The same module may do it again, as a notebook does.
        if (owner := _ENCODERS.get(name, kind).__module__) != kind.__module__:
            raise UsageError(f"{owner} already has an encoder named '{name}'. Choose another name.")
        _ENCODERS[name] = kind
        return kind

    return register


def encoder_named(name: str) -> type[Encoder]:
    if name not in _ENCODERS:
        choices = [own for own, kind in _ENCODERS.items() if kind is not ForegroundEncoder]
        raise UsageError(
            f"--policy.vision_backbone is '{name}', but the known encoders are {', '.join(choices)}."
            f"{did_you_mean(name, choices)} For a package's own, name the module that registers it with "
            "--discover_packages_path=MODULE, or in Python import it first."
        )
    return _ENCODERS[name]


def discover(module: str | None) -> None:
    """Import the module that the user named, which registers its encoders."""
    try:
        if module:
            importlib.import_module(module)
    except (ImportError, TypeError) as error:
        raise UsageError(
            f"--discover_packages_path={module} cannot be imported: {first_line(error)}. Give a module's dotted name, "
            "and install it or put its folder on PYTHONPATH."
        ) from error


register_encoder("frozen")(FrozenEncoder)
register_encoder("foreground")(ForegroundEncoder)
for _name in ("small", "resnet18", "resnet34", "resnet50"):
    register_encoder(_name)(TrainedEncoder)
