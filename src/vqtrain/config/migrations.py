"""The settings that each older format lacks, with values that reproduce its behaviour. Applied once, on loading.

A saved config names every setting of its release, so a change of default needs no entry here. A new setting does,
unless its default keeps the old behaviour.
"""

from vqtrain.config.schema import Settings, under

_FROM_FORMAT_1: Settings = {
    "dataset.skip_leading_pauses": False,
    "dataset.start_repeats": 1,
    "dataset.mend_wild_values": False,
    "policy.state_push": 0.0,
    "policy.smooth_offsets": False,
    "policy.outline_loss_weight": 0.0,
    "policy.use_tasks": False,
    "policy.blend_chunks": False,
}
_FROM_FORMAT_2: Settings = {
    "dataset.skip_waits": False,
    "dataset.eval_episodes": "last",
    "policy.optimizer_lr_backbone": None,
}
_FROM_FORMAT_3: Settings = {
    "policy.use_hues": False,
    "policy.sum_velocities": False,
    "policy.waypoint_loss_weight": 0.0,
    "policy.memory_steps": 0,
    "policy.memory_stride": 1,
}
_LACKING = _FROM_FORMAT_1 | _FROM_FORMAT_2 | _FROM_FORMAT_3
# Neither changed any weight.
_REMOVED = {"frames_on_device", "policy.task_encoder"}
_RENAMED = {"eval_freq": "env_eval_freq"}
# Nobody writes all of these by hand, so they identify a config that a run saved, whatever the file's name.
_ONLY_IN_SAVED_RUNS = {"resume", "checkpoint_path", "output_dir", "job_name", "save_minutes", "cudnn_deterministic"}


def is_saved_run(tree: Settings) -> bool:
    return tree.keys() >= _ONLY_IN_SAVED_RUNS


def migrated_run(tree: Settings) -> tuple[Settings, Settings]:
    """The settings that a config file lacks because of its age, and the file's settings under their current names."""
    tree = {_RENAMED.get(name, name): value for name, value in tree.items() if name not in _REMOVED}
    if isinstance(tree.get("policy"), dict):
        tree["policy"] = _without_removed(tree["policy"])
    if not is_saved_run(tree):
        return {}, tree
    return _LACKING, tree | ({"mixed_precision": "no"} if tree.get("mixed_precision") == "auto" else {})


def migrated_policy(settings: Settings) -> tuple[Settings, Settings]:
    """The same, for the settings of a saved policy."""
    return under("policy", _LACKING), _without_removed(settings)


def _without_removed(policy: Settings) -> Settings:
    return {name: value for name, value in policy.items() if f"policy.{name}" not in _REMOVED}
