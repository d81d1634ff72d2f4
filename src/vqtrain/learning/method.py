"""The learning method at a glance: which transforms a run applies, and which terms its loss has.

Their hyperparameters are `--policy.` flags, or constants in `settings.py`. Importing a module registers its transforms.
"""

from vqtrain.config.policy import PolicyConfig
from vqtrain.errors import UsageError
from vqtrain.learning import history, noise, perturbation, retries  # noqa: F401
from vqtrain.learning.loss_terms import LOSS_TERMS
from vqtrain.learning.setup import Setup
from vqtrain.learning.transforms import TRANSFORMS, Transform
from vqtrain.policy.model import VQBeT


def transforms_for(setup: Setup) -> list[Transform]:
    """The run's transforms, in the order in which they are applied."""
    policy = setup.policy
    cameras = setup.features.cameras
    has_waypoints = bool(setup.features.grippers)
    # A frozen encoder's images are augmented before they are cached, in `augmentation.py`.
    has_trained_encoder = bool(cameras) and not setup.has_frozen_encoder
    is_used = {
        "state_perturbation": True,
        "missed_grasp": has_waypoints,
        "history": policy.memory_steps > 0,
        "random_crop": has_trained_encoder and policy.crop_is_random,
        "colour_jitter": has_trained_encoder and setup.varies_colours,
        "keypoint_noise": any(setup.has_frozen_encoder or camera.mount == "fixed" for camera in cameras),
        "task_dropout": setup.features.takes_task,
        "code_sampling": not policy.teacher_forcing,
        "joint_blur": has_waypoints,
        "camera_dropout": has_waypoints,
    }
    _refuse_built_in("transforms", set(policy.transforms) & set(is_used))
    names = [name for name in is_used if is_used[name]] + policy.transforms
    return [TRANSFORMS[name](setup) for name in names]


def loss_weights(model: VQBeT) -> dict[str, float]:
    """The weight of each term of the transformer's loss."""
    policy = model.config
    has_outline = policy.outline_loss_weight and model.cameras and model.features.states
    built_in = {
        "code": 1.0,
        "offset": policy.offset_loss_weight,
        "waypoint": policy.waypoint_loss_weight if model.waypoints else None,
        "outline": policy.outline_loss_weight if has_outline else None,
        "stage": policy.stage_loss_weight if model.history else None,
    }
    _refuse_built_in("loss_terms", set(policy.loss_terms) & set(built_in))
    return {name: weight for name, weight in built_in.items() if weight is not None} | policy.loss_terms


def add_loss_terms(model: VQBeT) -> None:
    """Adds the terms to the model, so that their layers are optimized, saved and resumed with it."""
    for name in loss_weights(model):
        model.loss_terms[name] = LOSS_TERMS[name](model)


def check_names(policy: PolicyConfig) -> None:
    """Refuse an unknown name at once, before the data is read."""
    for name in policy.loss_terms:
        LOSS_TERMS[name]
    for name in policy.transforms:
        TRANSFORMS[name]


def _refuse_built_in(flag: str, names: set[str]) -> None:
    if names:
        raise UsageError(
            f"--policy.{flag} names '{min(names)}', which is built in and has its own flag. Remove that name."
        )
