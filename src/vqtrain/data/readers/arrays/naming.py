"""Which of an archive's columns are the actions, the states and the cameras, and what a policy calls them."""

import re

from vqtrain.config.commands import DatasetConfig
from vqtrain.data.findings import Findings, as_flag
from vqtrain.data.forces import is_force_sensor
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
# The last action, an annotator's targets and camera parameters: a robot observes none of these.
_NEVER_OBSERVED = re.compile(r"actions?$|datagen_info|sensor_param|intrinsic|extrinsic|cam2world")
# A simulator's object poses replace a camera, so a policy that had them would ignore its cameras.
_PRIVILEGED = re.compile(r"object|obj_|cube|privileged|env(ironment)?_state|is_grasped")
_OUTCOME = re.compile(r"(next[._/].*|rewards?|dones?|success|terminals?|truncated|discount|is_\w+|stage|timestamps?)")


def _lerobot_name(column: str, kind: Kind) -> str:
    """So that LeRobot's robots, our simulators and LeRobot datasets all fit with no renaming."""
    if column.startswith("observation.") and (kind != "frames" or "image" in column):
        return column
    *above, last = re.split(r"[/.]", column)
    if above and last in ("rgb", "depth") and not re.fullmatch(r"obs|observations?|images", above[-1]):
        last = above[-1]  # As in head_camera/rgb.
    if kind == "frames":
        if is_named_depth(column) and not is_named_depth(last):
            last += "_depth"
        return "observation.image" if last in ("img", "image", "pixels") else f"observation.images.{last}"
    if column == "actions" or _STATE.fullmatch(column):
        return "action" if column == "actions" else "observation.state"
    return _OBSERVED.sub("observation.", column, count=1).replace("/", ".") if _OBSERVED.match(column) else column


class _Columns:
    """The columns of one kind."""

    def __init__(self, kinds: dict[str, Kind], kind: Kind, name: str) -> None:
        self.columns = [column for column in kinds if kinds[column] == kind]
        self.name = name
        usual = [_lerobot_name(column, kind) for column in self.columns]
        self.names = {
            column: key if usual.count(key) == 1 else column for column, key in zip(self.columns, usual, strict=True)
        }

    def keys(self, chosen: list[str]) -> Keys:
        return {self.names[column]: column for column in chosen}

    def asked(self, flag: str, keys: list[str]) -> Keys:
        """Keys stay as the user typed them: our name, the dataset's name, or the last part of the dataset's name."""
        found = {}
        for key in keys:
            exact = [
                column for column in self.columns if key in (column, self.names[column], f"data/{column}", f"/{column}")
            ]
            matches = exact or [column for column in self.columns if column.endswith(f"/{key}")]
            if len(matches) != 1:
                check_keys(flag, [key], self.columns, self.name)
            found[key] = matches[0]
        check_keys(flag, [found[key] for key in keys], self.columns, self.name)
        return found


def choose(
    kinds: dict[str, Kind], grids: set[str], unfit: set[str], config: DatasetConfig, name: str, findings: Findings
) -> Choice:
    """The `unfit` columns are used only if the user names them. So are `grids` of numbers, as a state."""
    numbers = _Columns(kinds, "numbers", name)
    frames = _Columns(kinds, "frames", name)

    def refusal(what: str, flag: str, likely: list[str]) -> UsageError:
        return UsageError(
            f"{name} {what}. Its numeric columns are: {', '.join(numbers.columns) or 'none'}. Its image columns are: "
            f"{', '.join(frames.columns) or 'none'}. Choose with --dataset.action_keys, --dataset.state_keys and "
            f"--dataset.camera_keys, as in {as_flag(f'dataset.{flag}', likely or ['NAME'])}."
        )

    actions = numbers.keys([column for column in numbers.columns if numbers.names[column] == "action"])
    actions |= numbers.keys(
        [column for column in numbers.columns if actions and column == "base_action" and column not in unfit]
    )
    if not (actions or config.action_keys) and "robot0_eef_rot_axis_angle" in kinds:
        raise UsageError(
            f"{name} is a UMI dataset, which has no actions and stores its images as JPEG XL. Convert it to a LeRobot "
            "dataset whose action is the gripper's next pose and width."
        )
    if not (actions := numbers.asked("action_keys", config.action_keys) if config.action_keys else actions):
        raise refusal(
            "has no obvious action column", "action_keys", [column for column in numbers.columns if "act" in column]
        )
    if config.camera_keys is None:
        images = [
            column
            for column in frames.columns
            if not (is_named_depth(column) or re.search("segm|_seg|third_view", column))
        ]
        cameras = frames.keys([column for column in images if column not in unfit])
    else:
        cameras = frames.asked("camera_keys", config.camera_keys)
    candidates = [
        column for column in numbers.columns if column not in actions.values() and not _OUTCOME.fullmatch(column)
    ]
    if config.state_keys is not None:
        states = _Columns(kinds | dict.fromkeys(grids, "numbers"), "numbers", name).asked(
            "state_keys", config.state_keys
        )
        cameras = {key: column for key, column in cameras.items() if column not in states.values()}
    else:
        usable = [column for column in candidates if column not in unfit]
        states = numbers.keys(_usual_states(numbers, usable, bool(cameras)))
        if candidates and not states:
            raise refusal("has no obvious state columns", "state_keys", candidates[:1])
    if not (states or cameras):
        raise refusal("would give the policy no input", "state_keys", candidates[:1])

    chosen = states | actions | cameras
    if renamed := [f"{column} as {key}" for key, column in chosen.items() if key != column]:
        findings.note(f"These columns are renamed for the policy: {', '.join(renamed)}.")
    if unused := [column for column in candidates + frames.columns if column not in chosen.values()]:
        findings.note(
            f"These columns are not used: {', '.join(unused)}. To use one, name it in --dataset.state_keys, "
            "action_keys or camera_keys."
        )
    for column, kind in kinds.items():
        if kind == "other" and column not in chosen.values() and not _OUTCOME.fullmatch(column):
            report = findings.warn if re.search("image|img|rgb|cam", column) else findings.note
            report(f"{column} is left out: its values are neither vectors nor single images.")
    forces = [column for column in candidates if is_force_sensor(column) and column not in (*chosen.values(), *unfit)]
    return Choice(states, actions, cameras, [numbers.names[column] for column in forces])


def _usual_states(numbers: _Columns, candidates: list[str], has_cameras: bool) -> list[str]:
    candidates = [
        column
        for column in candidates
        if not (_NEVER_OBSERVED.search(column) or (has_cameras and _PRIVILEGED.search(column)))
    ]
    if named := [column for key in USUAL_STATES for column in candidates if numbers.names[column] == key]:
        # ManiSkill keeps the hand's pose, the goal and the objects separate from the joints.
        extra = "obs/extra/(tcp_pose|goal)" if has_cameras else "obs/extra/"
        return named + [column for column in candidates if re.match(extra, column)]
    if known := [column for column in candidates if _PROPRIOCEPTION.fullmatch(column)]:
        objects = [column for column in candidates if _OBSERVED.match(column) and _PRIVILEGED.search(column)]
        return known + (["obs/object"] if "obs/object" in objects else objects)
    return [column for column in candidates if _OBSERVED.match(column)]
