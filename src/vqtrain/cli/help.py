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

OVERVIEW = """\
Train a robot policy from demonstrations. Usage: vqtrain [COMMAND] [FLAGS]
  train       Train a policy (the default). Without flags, it runs a demo.
  check       Find problems in a dataset, or why a recorded episode failed.
  eval        Score a policy on a dataset or in a simulator.
  export      Save a policy for LeRobot or ONNX Runtime.
  serve, ros  Run a policy as a server, or as a ROS 2 node.
  view        Show a dataset or a robot's recording.
  trials      Count successes on your robot.
  compare     Show runs side by side.
  cache       Show or clear the caches.

  --dataset.root=DIR                The dataset's folder.
  --dataset.repo_id=USER/NAME       A dataset on the Hugging Face Hub.
  --dataset.exclude_episodes="[3]"  Leave out these episodes.
  --dataset.camera_keys=KEY,KEY     Use only these cameras.
  --output_dir=DIR                  The folder for the results.
  --resume=true                     Continue the run in that folder, if any.
  --policy.path=RUN                 The policy to fine-tune, score or export.
  --policy.device=auto              auto, cpu, cuda, mps or xpu.
  --steps=N                         Training steps. Default: set from the data.
  --config_path=FILE                A config file, or the name of a recipe.

For more flags and an example, run: vqtrain COMMAND --help"""
# What each command does, and an example.
_INTRODUCTIONS = {
    "train": (
        "Train a policy on a LeRobot dataset, ROS bags, HDF5, zarr or a table.",
        "vqtrain --dataset.root=my_dataset --output_dir=outputs/my_run --resume=true",
    ),
    "check": (
        "Find problems in a dataset before you train. It takes the same flags as training.\n"
        "For a robot's recording, add --policy.path to see why each episode failed.",
        "vqtrain check --dataset.root=my_dataset --output_dir=outputs/check",
    ),
    "eval": (
        "Score a policy on recorded episodes, or by rollouts in a simulator.",
        "vqtrain eval --policy.path=outputs/my_run --dataset.root=my_dataset",
    ),
    "export": (
        "Save a policy for LeRobot or ONNX Runtime, and print how to run it.",
        "vqtrain export --policy.path=outputs/my_run --format=lerobot --output_dir=outputs/for_lerobot",
    ),
    "serve": (
        "Run a policy as a server for openpi's websocket client.",
        "vqtrain serve --policy.path=outputs/my_run --port=8000",
    ),
    "ros": (
        "Run a policy as a ROS 2 node. Put ROS's own arguments last, after --ros-args.",
        "vqtrain ros --policy.path=outputs/my_run",
    ),
    "view": (
        "Show a dataset or a robot's recording in Rerun.",
        "vqtrain view my_dataset --episode=2",
    ),
}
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
_COMPARE = """\
vqtrain compare RUN RUN... [--csv=FILE]

Show the settings in which runs differ, their scores and their trials.

  RUN         A run, a checkpoint, an evaluation, or anything that `vqtrain trials` takes.
  --csv=FILE  Also write one row for each to this file.

Example: vqtrain compare outputs/my_run outputs/round_1
"""
_CACHE = """\
vqtrain cache        Show where the caches are, and their sizes.
vqtrain cache clear  Remove what no run is using. Your datasets and runs are not changed.
"""
_TRIALS = """\
vqtrain trials POLICY [POLICY...] [--record=DIR]

Count how often policies succeed on your robot, and find out which one is better.

It names the policy to try next, in a fair random order. You set up the scene, run that policy in
another terminal, and type y for a success or n for a failure. It does not move the robot itself.
After each trial, it shows the success rates and whether their difference is more than chance.
You can stop at any time. The same command continues where you stopped.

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
    return textwrap.fill(help_text, 100, initial_indent=f"  --{name:<28} ", subsequent_indent=" " * 33)


def help_text(command: str, everything: bool) -> str:
    if command not in CONFIGS:
        return {"trials": _TRIALS, "compare": _COMPARE, "cache": _CACHE}[command]
    flags = flags_of(CONFIGS[command])
    common = {title: [flags[name] for name in names.split()] for title, names in _COMMON[command].items()}
    purpose, example = _INTRODUCTIONS[command]
    lines = [purpose, f"Example: {example}", ""]
    for title, group in (grouped_flags(command) if everything else common).items():
        lines.append(f"{title}:")
        for flag in group:
            default = "" if flag.default is None or flag.is_derived else f" Default: {show_default(flag.default)}."
            lines.append(_line(flag.name, flag.help + default))
    if CONFIGS[command] is TrainConfig:
        lines += [
            "Recipes:",
            _line("config_path", f"A YAML or JSON file, or one of: {', '.join(recipes())}. Flags override it."),
        ]
    return "\n".join(lines if everything else [*lines, f"\nFor all flags, run: vqtrain {command} --help=all"])
