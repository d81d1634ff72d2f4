"""The camera encoders, by the name that `--policy.vision_backbone` takes."""

from vqtrain.policy.encoder import Encoder
from vqtrain.policy.frozen import FrozenEncoder
from vqtrain.policy.vision import ForegroundEncoder, TrainedEncoder
from vqtrain.registry import Registry

ENCODERS = Registry(Encoder, "encoder", "policy.vision_backbone")
register_encoder = ENCODERS.register

register_encoder("frozen")(FrozenEncoder)
for _name in ("small", "resnet18", "resnet34", "resnet50"):
    register_encoder(_name)(TrainedEncoder)


def encoder_named(name: str) -> type[Encoder]:
    # Only stored runs have the foreground encoder, so it is not offered.
    return ForegroundEncoder if name == "foreground" else ENCODERS[name]
