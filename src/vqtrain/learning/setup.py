"""Everything about a run that transforms, loss terms and batches need."""

from dataclasses import dataclass

from vqtrain.config.features import Features
from vqtrain.config.policy import PolicyConfig
from vqtrain.data.dataset import Dataset
from vqtrain.learning.curriculum import Curriculum
from vqtrain.policy.encoders import encoder_named


@dataclass(frozen=True)
class Setup:
    policy: PolicyConfig
    features: Features
    curriculum: Curriculum
    seed: int
    tokenizer_steps: range
    transformer_steps: range
    global_batch_size: int
    n_micro_batches: int
    optimizer: str
    varies_colours: bool

    @property
    def dataset(self) -> Dataset:
        """The timesteps that are imitated, held-out ones included."""
        return self.curriculum.split.dataset

    @property
    def has_frozen_encoder(self) -> bool:
        return encoder_named(self.policy.vision_backbone).is_frozen
