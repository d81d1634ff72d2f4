"""Which of an archive's columns are the actions, the states and the cameras, and what a policy calls them."""

import re

from vqtrain.config.commands import DatasetConfig
from vqtrain.data.findings import Findings, as_flag
from vqtrain.data.readers.arrays.archive import Kind
from vqtrain.data.readers.selection import USUAL_STATES, Choice, Keys, check_keys, is_named_depth
from vqtrain.errors import UsageError

_OBSERVED = re.compile(r"(obs|observations?)[/.]")
_STATE = re.compile(r"((obs|observations?)[/.](agent/)?)?(state|qpos|agent_pos)|obs|observations?")
# What robomimic, LIBERO, Isaac Lab and Diffusion Policy's real robot give their own policies.
_PROPRIOCEPTION = re.compile(
    r"(obs/)?((robot\d_|left_|right_)?(eef_pos|eef_quat)|robot\d_gripper_qpos|(joint|gripper)_states|robot_eef_pose)"
    r"|obs/(joint_pos|gripper_pos|robot_joint_pos|hand_joint_state)"
)
# The last action, an annotator's targets and a camera's own numbers: none is what a robot observes.
_NEVER_OBSERVED = re.compile(r"actions?$|datagen_info|sensor_param|intrinsic|extrinsic|cam2world")
# A simulator's knowledge of the objects stands in for a camera, and would keep one from being used.
_PRIVILEGED = re.compile(r"object|obj_|cube|privileged|env(ironment)?_state|is_grasped")
_OUTCOME = re.compile(r"(next[._/].*|rewards?|dones?|success|terminals?|truncated|discount|is_\w+|stage|timestamps?)")


def _lerobot_name(own: str, kind: Kind) -> str:
    """So that LeRobot's robots, our simulators and LeRobot datasets all fit with no renaming."""
    if own.startswith("observation.") and (kind != "frames" or "image" in own):
        return own
    *above, last = re.split(r"[/.]", own)
    if above and last in ("rgb", "depth") and not re.fullmatch(r"obs|observations?|images", above[-1]):
        last = above[-1]  # As in head_camera/rgb.
    if kind == "frames":
        last += "_depth" * (is_named_depth(own) and not is_named_depth(last))
        return "observation.image" if last in ("img", "image", "pixels") else f"observation.images.{last}"
    if own == "actions" or _STATE.fullmatch(own):
        return "action" if own == "actions" else "observation.state"
    return _OBSERVED.sub("observation.", own, count=1).replace("/", ".") if _OBSERVED.match(own) else own


class _Columns:
    """Those of one kind."""

    def __init__(self, kinds: dict[str, Kind], kind: Kind, name: str) -> None:
        self.own = [own for own in kinds if kinds[own] == kind]
        self.name = name
        usual = [_lerobot_name(own, kind) for own in self.own]
        self.names = {own: key if usual.count(key) == 1 else own for own, key in zip(self.own, usual, strict=True)}

    def keys(self, chosen: list[str]) -> Keys:
        return {self.names[own]: own for own in chosen}

    def asked(self, flag: str, keys: list[str]) -> Keys:
        """A key keeps the user's spelling: ours, the dataset's, or the end of the dataset's."""
        found = {}
        for key in keys:
            exact = [own for own in self.own if key in (own, self.names[own], f"data/{own}", f"/{own}")]
            matches = exact or [own for own in self.own if own.endswith(f"/{key}")]
            if len(matches) != 1:
                check_keys(flag, [key], self.own, self.name)
            found[key] = matches[0]
        check_keys(flag, [found[key] for key in keys], self.own, self.name)
        return found


def choose(
    kinds: dict[str, Kind], grids: set[str], unfit: set[str], config: DatasetConfig, name: str, findings: Findings
) -> Choice:
    """The `unfit` columns are used only if the user names them. So are `grids` of numbers, as a state."""
    numbers = _Columns(kinds, "numbers", name)
    frames = _Columns(kinds, "frames", name)

    def refusal(what: str, flag: str, likely: list[str]) -> UsageError:
        return UsageError(
            f"{name} {what}. Its numbers are: {', '.join(numbers.own) or 'none'}; its frames: "
            f"{', '.join(frames.own) or 'none'}. Choose with --dataset.action_keys, --dataset.state_keys and "
            f"--dataset.camera_keys, as in {as_flag(f'dataset.{flag}', likely or ['NAME'])}."
        )

    actions = numbers.keys([own for own in numbers.own if numbers.names[own] == "action"])
    actions |= numbers.keys([own for own in numbers.own if actions and own == "base_action" and own not in unfit])
    if not (actions or config.action_keys) and "robot0_eef_rot_axis_angle" in kinds:
        raise UsageError(
            f"{name} is UMI's, which records no actions and keeps its frames as JPEG XL. Convert it to a LeRobot "
            "dataset whose action is the gripper's next pose and width."
        )
    if not (actions := numbers.asked("action_keys", config.action_keys) if config.action_keys else actions):
        raise refusal("has no plain column of actions", "action_keys", [own for own in numbers.own if "act" in own])
    if config.camera_keys is None:
        pictures = [own for own in frames.own if not (is_named_depth(own) or re.search("segm|_seg|third_view", own))]
        cameras = frames.keys([own for own in pictures if own not in unfit])
    else:
        cameras = frames.asked("camera_keys", config.camera_keys)
    candidates = [own for own in numbers.own if own not in actions.values() and not _OUTCOME.fullmatch(own)]
    if config.state_keys is not None:
        states = _Columns(kinds | dict.fromkeys(grids, "numbers"), "numbers", name).asked(
            "state_keys", config.state_keys
        )
        cameras = {key: own for key, own in cameras.items() if own not in states.values()}
    elif (
        not (
            states := numbers.keys(
                _usual_states(numbers, [own for own in candidates if own not in unfit], bool(cameras))
            )
        )
        and candidates
    ):
        raise refusal("does not show which numbers a robot observes", "state_keys", candidates[:1])
    if not (states or cameras):
        raise refusal("would give the policy no input", "state_keys", candidates[:1])

    chosen = states | actions | cameras
    if renamed := [f"{own} as {key}" for key, own in chosen.items() if key != own]:
        findings.note(f"The policy will know {', '.join(renamed)}.")
    if unused := [own for own in candidates + frames.own if own not in chosen.values()]:
        findings.note(f"Used only if --dataset.state_keys, action_keys or camera_keys says so: {', '.join(unused)}.")
    for own in (
        own for own in kinds if kinds[own] == "other" and own not in chosen.values() and not _OUTCOME.fullmatch(own)
    ):
        tell = findings.warn if re.search("image|img|rgb|cam", own) else findings.note
        tell(f"{own} is left out: a row of it is neither a vector nor one picture.")
    return Choice(states, actions, cameras)


def _usual_states(numbers: _Columns, candidates: list[str], has_cameras: bool) -> list[str]:
    candidates = [
        own for own in candidates if not (_NEVER_OBSERVED.search(own) or (has_cameras and _PRIVILEGED.search(own)))
    ]
    if named := [own for key in USUAL_STATES for own in candidates if numbers.names[own] == key]:
        # ManiSkill keeps the hand's pose, the goal and the objects apart from the joints.
        return named + [own for own in candidates if re.match("obs/extra/" + "(tcp_pose|goal)" * has_cameras, own)]
    if known := [own for own in candidates if _PROPRIOCEPTION.fullmatch(own)]:
        objects = [own for own in candidates if _OBSERVED.match(own) and _PRIVILEGED.search(own)]
        return known + (["obs/object"] if "obs/object" in objects else objects)
    return [own for own in candidates if _OBSERVED.match(own)]
