"""What the method needs to know of a run."""

from dataclasses import dataclass

from vqtrain.config.features import Features
from vqtrain.config.policy import PolicyConfig
from vqtrain.learning.curriculum import Curriculum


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
