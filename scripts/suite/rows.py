"""What the suite trains on, and where it scores each policy."""

import math
from dataclasses import dataclass

Flags = tuple[str, ...]

# Without shadows and reflections, as the demonstrations are drawn.
PLAIN_FRAMES = "--env.kwargs={effects: false}"
ALOHA = ("--env.type=aloha", "--env.task=AlohaTransferCube-v0", PLAIN_FRAMES, "--env.seconds_after_success=2.6")
STEADY_ALOHA = (*ALOHA, "--env.seconds_after_success=3.6")
PUSHT = ("--env.type=pusht",)
PRESS = ("--env.type=press",)
ROOMS = ["home", "light", "bump", "clutter", "cloth", "tomorrow"]
TOP_CAMERA = "--dataset.camera_keys=[observation.images.top]"
POSITIONS = ("--dataset.camera_keys=[]", "--dataset.state_keys=[observation.state,objects]")
BLOCKS = ["so101-pick-red", "so101-pick-blue"]
CHORES = ["place", "stack", "insert", "tidy", "dip", "put-back"]
HESITANT_ALOHA = "aloha-hesitant"
# Each set of students' demonstrations, with its task in students.py.
STUDENTS = dict.fromkeys(["single_a", "single_b", "single_e"], "OneCube-v0") | dict.fromkeys(
    ["multi_c", "multi_d", "multi_e", "multi_f"], "NamedCube-v0"
)


@dataclass(frozen=True)
class Row:
    data: list[str]
    trials: dict[str, list[Flags]]  # for each line of the table, the evaluations that share its episodes
    flags: Flags = ()
    takes_goals: bool = False

    @property
    def has_scenes(self) -> bool:
        return not self.data[0].startswith(("pusht", "press", *STUDENTS)) and self.flags != POSITIONS

    @property
    def has_baseline(self) -> bool:
        """Whether a plain MLP is scored too. It has no cameras, and knows one task."""
        return self.flags == POSITIONS or self.data == ["pusht_keypoints"] or self.data[0].startswith("single")


def recording_arguments(data: str, n_episodes: int | None) -> list[str]:
    """Those of record.py, without the folder."""
    count = str(n_episodes or (30 if data in BLOCKS else 50))
    if data == HESITANT_ALOHA:
        return ["aloha-uneven", count, "--hesitant", "--no-cameras"]
    has_wrist = data.startswith("so101") or data in ("pick-place", "assembly", "aloha-uneven")
    return [data, count, "--wrist"] if has_wrist else [data, count]


def single(data: str, env: Flags, *flags: str) -> Row:
    return Row([data], {"": [env]}, flags)


def metaworld(task: str) -> Flags:
    return "--env.type=metaworld", f"--env.task={task}-v3", "--env.episode_length=200", PLAIN_FRAMES


def so101(data: str) -> Flags:
    task = data.removeprefix("so101-")
    flags = "--env.type=so101", f"--env.task={task}", PLAIN_FRAMES
    return flags if task in CHORES else (*flags, "--env.seconds_after_success=0.4")


HARD = ["shelf-place", "basketball", "sweep-into"]
# Choose no setting by these: they show what a new task can expect.
NEVER_TUNED_ON = ["hammer", "bin-picking", "coffee-pull", "box-close", "stick-push", "plate-slide", "lever-pull"]
TUNED_ON = {"pick-place": metaworld("pick-place"), "assembly": metaworld("assembly"), "aloha-uneven": ALOHA}
ARM_ROWS = {
    **{task: single(task, env, TOP_CAMERA) for task, env in TUNED_ON.items()},
    **{f"{task}-wrist": single(task, env) for task, env in TUNED_ON.items()},
    **{task: single(task, metaworld(task)) for task in HARD + NEVER_TUNED_ON},
    "so101": single("so101-pick-place", so101("pick-place")),
    "so101-named-block": Row(BLOCKS, {"": [(*so101(data), f"--eval.task={data}") for data in BLOCKS]}),
    "aloha-steady": single("aloha-steady", STEADY_ALOHA),
    "aloha-position": single("aloha-steady", STEADY_ALOHA, *POSITIONS),
    "aloha-hesitant": single(HESITANT_ALOHA, (*ALOHA, "--env.episode_length=1000"), *POSITIONS),
    **{chore: single(f"so101-{chore}", so101(chore)) for chore in CHORES},
    **{f"{chore}-position": single(f"so101-{chore}", so101(chore), *POSITIONS) for chore in CHORES},
    "press": Row(["press"], {"": [PRESS], "with an offset of 1 N": [(*PRESS, "--env.kwargs={offset: 1}")]}),
    "press-without-force": single(
        "press", PRESS, "--dataset.state_keys=[observation.state,observation.environment_state]"
    ),
    "pusht-keypoints": single("pusht_keypoints", PUSHT),
    "pusht-camera": single("pusht", PUSHT),
}

TARGETS = {"centre": PUSHT, "corner": (*PUSHT, f"--env.kwargs={{goal_pose: [356, 356, {math.pi / 4}]}}")}
SENTENCES = {
    "centre": "Push the T-shaped block onto the T-shaped target.",
    "corner": "Push the T-shaped block onto the target near the lower right corner.",
}
BOTH, RECIPE = ["pusht_keypoints", "pusht_keypoints_corner"], "--config_path=pusht_keypoints"
TOLD = {target: [(*env, f"--eval.task={SENTENCES[target]}")] for target, env in TARGETS.items()}

MT10 = ["reach", "push", "pick-place", "door-open", "drawer-open", "drawer-close", "button-press-topdown"]
MT10 += ["peg-insert-side", "window-open", "window-close"]

ROWS = ARM_ROWS | {
    **{name: single(name, (f"--env.type=students:{task}",)) for name, task in STUDENTS.items()},
    "centre-alone": single(BOTH[0], TARGETS["centre"], RECIPE),
    "corner-alone": single(BOTH[1], TARGETS["corner"], RECIPE),
    "by-sentence": Row(BOTH, TOLD, (RECIPE,)),
    "by-goal": Row(
        BOTH,
        TOLD,
        (RECIPE, "--policy.goal_keys=[observation.environment_state]", "--dataset.eval_split=0.02"),
        takes_goals=True,
    ),
    "mt10": Row(
        MT10,
        {task: [(*metaworld(task), f"--eval.task={task}")] for task in MT10},
        ("--config_path=metaworld_mt10", TOP_CAMERA),
    ),
}
