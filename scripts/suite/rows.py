"""What the suite trains on, and where it scores each policy."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

Flags = tuple[str, ...]

# Without shadows and reflections, as the demonstrations are drawn.
PLAIN_FRAMES = "--env.kwargs={effects: false}"
ALOHA = ("--env.type=aloha", "--env.task=AlohaTransferCube-v0", PLAIN_FRAMES)
PUSHT = ("--env.type=pusht",)


@dataclass(frozen=True)
class Row:
    data: list[str]
    trials: dict[str, list[Flags]]  # for each line of the table, the evaluations that share its episodes
    flags: Flags = ()
    takes_goals: bool = False


def single(data: str, env: Flags, *flags: str) -> Row:
    return Row([data], {"": [env]}, flags)


def metaworld(task: str) -> Flags:
    return "--env.type=metaworld", f"--env.task={task}-v3", PLAIN_FRAMES


ARM_ROWS = {
    "aloha-position": single(
        "aloha-steady", ALOHA, "--dataset.camera_keys=[]", "--dataset.state_keys=[observation.state,objects]"
    ),
    "aloha-steady": single("aloha-steady", ALOHA),
    "aloha-uneven": single("aloha-uneven", ALOHA),
    **{
        task: single(task, metaworld(task))
        for task in ("pick-place", "assembly", "shelf-place", "basketball", "sweep-into")
    },
    "pusht-keypoints": single("pusht_keypoints", PUSHT),
    "pusht-camera": single("pusht", PUSHT),
}

TARGETS = {"centre": PUSHT, "corner": (*PUSHT, f"--env.kwargs={{goal_pose: [356, 356, {math.pi / 4}]}}")}
SENTENCES = {
    "centre": "Push the T-shaped block onto the T-shaped target.",
    "corner": "Push the T-shaped block onto the target near the lower right corner.",
}
REWORDINGS = json.loads(Path(__file__).with_name("rewordings.json").read_text())
BOTH, RECIPE = ["pusht_keypoints", "pusht_keypoints_corner"], "--config_path=pusht_keypoints"
TOLD = {target: [(*env, f"--eval.task={SENTENCES[target]}")] for target, env in TARGETS.items()}
REWORDED = {
    f"{target}, reworded": [(*env, f"--eval.task={wording}") for wording in REWORDINGS[target]]
    for target, env in TARGETS.items()
}

MT10 = ["reach", "push", "pick-place", "door-open", "drawer-open", "drawer-close", "button-press-topdown"]
MT10 += ["peg-insert-side", "window-open", "window-close"]

ROWS = ARM_ROWS | {
    "centre-alone": single(BOTH[0], TARGETS["centre"], RECIPE),
    "corner-alone": single(BOTH[1], TARGETS["corner"], RECIPE),
    "by-sentence": Row(BOTH, TOLD | REWORDED, (RECIPE, "--policy.task_encoder=sentence-transformers/all-MiniLM-L6-v2")),
    "by-goal": Row(
        BOTH,
        TOLD,
        (RECIPE, "--policy.goal_keys=[observation.environment_state]", "--dataset.eval_split=0.02"),
        takes_goals=True,
    ),
    "mt10": Row(
        MT10, {task: [(*metaworld(task), f"--eval.task={task}")] for task in MT10}, ("--config_path=metaworld_mt10",)
    ),
}
