"""Which transforms a run applies. The terms of its loss are listed in `policy/loss_terms.py`."""

from vqtrain.learning import history, transforms, waypoints
from vqtrain.learning.future_states import FutureStates
from vqtrain.learning.perturbation import StatePerturbation
from vqtrain.learning.retries import MissedGrasp
from vqtrain.learning.setup import Setup
from vqtrain.policy.encoders import encoder_named


def transforms_for(setup: Setup) -> list[transforms.Transform]:
    policy = setup.policy
    features = setup.features
    cameras = features.cameras
    # A frozen encoder's frames are augmented once, before they are cached.
    is_frozen = encoder_named(policy.vision_backbone).is_frozen
    perturbation = StatePerturbation(setup)
    chosen: list[transforms.Transform] = [perturbation]
    misses = MissedGrasp(setup)
    if features.grippers:
        chosen.append(misses)
    if policy.memory_steps:
        chosen += [history.HistoryAugmentation(setup, perturbation, misses)]
    if cameras and not is_frozen and policy.crop_is_random:
        chosen.append(transforms.RandomCrop(cameras))
    if cameras and not is_frozen and setup.varies_colours:
        chosen.append(transforms.ColourJitter(len(cameras)))
    if any(is_frozen or camera.mount == "fixed" for camera in cameras):
        chosen.append(transforms.KeypointNoise(policy, len(cameras), share=1 / 3 if is_frozen else 1))
    if features.takes_task:
        chosen.append(transforms.TaskDropout())
    if not policy.teacher_forcing:
        chosen.append(transforms.CodeSampling(policy))
    if features.grippers:
        chosen += [waypoints.Waypoints(setup), waypoints.JointBlur(setup), waypoints.CameraDropout()]
    if cameras and policy.outline_loss_weight:
        chosen.append(FutureStates(setup.curriculum, features.takes_task))
    return chosen
