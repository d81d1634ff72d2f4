"""`--help`, generated from the config classes."""

import json
import textwrap
from typing import Any

from vqtrain.config.commands import EvalConfig, ExportConfig, RosConfig, ServeConfig, TrainConfig, ViewConfig
from vqtrain.config.parsing import recipes
from vqtrain.config.schema import Flag, flags_of

CONFIGS: dict[str, type] = {
    "train": TrainConfig,
    "check": TrainConfig,
    "eval": EvalConfig,
    "export": ExportConfig,
    "serve": ServeConfig,
    "ros": RosConfig,
    "view": ViewConfig,
}

_USAGE = """\
Train VQ-BeT robot policies from demonstrations: LeRobot datasets, ROS bags, HDF5, zarr or plain tables.

  vqtrain                                     run the demo
  vqtrain [train] --dataset.root=DIR [flags]  train
  vqtrain check --dataset.root=DIR [flags]    inspect the data, with train's flags
  vqtrain eval --policy.path=P --dataset.root=DIR | --env.type=NAME
  vqtrain export --policy.path=P --format=lerobot|onnx --output_dir=OUT
  vqtrain serve --policy.path=P [--host=127.0.0.1 --port=8000]
  vqtrain ros --policy.path=P [--ros-args ...]
  vqtrain view PATH [--episode=N]             show a dataset or a robot's recording in Rerun
  vqtrain trials POLICY [POLICY...]           count successes on a robot
  vqtrain compare RUN RUN... [--csv=FILE]     the settings that differ, and the scores
  vqtrain cache [clear]                       show or clear the caches
"""
_EXECUTION = "policy.n_action_steps policy.n_skipped_actions policy.bet_softmax_temperature"
_DATA = (
    "dataset.root dataset.repo_id dataset.exclude_episodes dataset.camera_keys dataset.state_keys dataset.action_keys"
)
_COMMON = {
    "train": {
        "Data": _DATA,
        "Run": "output_dir resume steps seed",
        "Device": "policy.device",
        "Policy": "policy.path policy.vision_backbone policy.image_size",
        "Evaluation": "dataset.eval_split env.type eval.n_episodes",
    },
    "check": {"Data": f"{_DATA} dataset.fps policy.image_size"},
    "eval": {
        "Policy": f"policy.path policy.device {_EXECUTION} output_dir",
        "Rollouts": "env.type env.task env.features_map eval.n_episodes eval.n_videos seed",
        "Recorded episodes": "dataset.root dataset.repo_id dataset.episodes",
    },
    "export": {"Export": f"policy.path format output_dir {_EXECUTION}"},
    "serve": {"Server": f"policy.path policy.device host port record policy.hold_still {_EXECUTION}"},
    "ros": {"Node": f"policy.path policy.device record policy.hold_still {_EXECUTION}"},
    "view": {"View": "path episode policy.path save follow"},
}
_TRIALS = """\
vqtrain trials POLICY [POLICY...] [--record=DIR]

Count how often policies succeed on your robot, and find out which one is better.

It names the policy to try next, in a fair random order. You set up the scene, run that policy in
another terminal, and type y for a success or n for a failure. It does not move the robot itself.
After each trial, it shows the success rates and whether their difference is more than chance.
You can stop at any time. The same command goes on where you stopped.

  POLICY        A run, a checkpoint, an export, or the folder of any other policy, such as LeRobot's ACT.
                A plain name works too. The trials go in trials.jsonl in the folder, or under outputs/trials.
  --record=DIR  Also attach each outcome to its episode in this recording. Saved episodes that have no
                outcome are asked about first.

Example: vqtrain trials outputs/my_run my_act_policy
"""


def show_default(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def grouped_flags(command: str) -> dict[str, list[Flag]]:
    groups: dict[str, list[Flag]] = {}
    for flag in flags_of(CONFIGS[command]).values():
        groups.setdefault(flag.name.partition(".")[0] if "." in flag.name else "general", []).append(flag)
    return groups


def _line(name: str, help_text: str) -> str:
    return textwrap.fill(help_text, 118, initial_indent=f"  --{name:<34} ", subsequent_indent=" " * 39)


def help_text(command: str, everything: bool) -> str:
    if command == "trials":
        return _TRIALS
    if command not in CONFIGS:
        return _USAGE
    flags = flags_of(CONFIGS[command])
    common = {title: [flags[name] for name in names.split()] for title, names in _COMMON[command].items()}
    lines = [_USAGE]
    for title, group in (grouped_flags(command) if everything else common).items():
        lines.append(f"{title}:")
        for flag in group:
            default = "" if flag.default is None or flag.is_derived else f" [{show_default(flag.default)}]"
            lines.append(_line(flag.name, flag.help + default))
    if CONFIGS[command] is TrainConfig:
        lines += [
            "Recipes:",
            _line("config_path", f"A YAML or JSON file, or one of: {', '.join(recipes())}. Flags override it."),
        ]
    return "\n".join(lines if everything else [*lines, f"\nEvery flag: vqtrain {command} --help=all"])
