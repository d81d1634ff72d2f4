"""Count how often valid input is refused or stops the arm: `refusals.py DATASET[,ENV_TYPE,TASK]...`.

The checks are fitted to four fifths of a dataset's episodes, as in training, and need no trained weights. They then get
every timestep of the other episodes, as in mid-episode, and those of the first half second as an episode's start. With
an environment, they also get 30 starts in each room.
"""

import contextlib
import io
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from vqtrain import TrainConfig
from vqtrain.config.commands import EnvConfig
from vqtrain.control.description import describe
from vqtrain.data.assembly import with_images
from vqtrain.data.dataset import Split
from vqtrain.data.findings import Findings
from vqtrain.evaluation.environments import Environment
from vqtrain.policy.model import VQBeT
from vqtrain.runtime.inputs import Inputs, Refusal, read_observation
from vqtrain.runtime.monitor import Monitor
from vqtrain.training import preparation
from vqtrain.training.launch import launched
from vqtrain.training.plan import RunPlan, layered

ROOMS = ["home", "light", "bump", "clutter", "cloth", "tomorrow"]
STARTS_IN_A_ROOM, MOST_EPISODES = 30, 20


def plan_for(root: str) -> RunPlan:
    config = layered(TrainConfig.load(dataset={"root": root, "eval_split": 0.2}, policy={"device": "cpu"}))
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        launched(config) as launch,
    ):
        request, dataset = preparation.survey(config, preparation.Start(), None, Findings())
        request.finds_unusual = False
        return preparation.plan_run(config, preparation.Start(), request, with_images(dataset, request), launch)


def at_a_start(monitor: Monitor, tick: Inputs) -> str:
    try:
        monitor.admit(tick)
    except Refusal as refusal:
        return str(refusal)
    return ""


def on_recordings(monitor: Monitor, split: Split) -> Iterator[str]:
    dataset = split.dataset.as_recorded
    for episode in split.held_out[:MOST_EPISODES]:
        monitor.reset()
        rows = dataset.with_own_images(np.array(dataset.episodes[episode]))
        for row in rows:
            tick = Inputs(dataset.state[[row]], dataset.images_at(np.array([row])), False, [""])
            if row - rows[0] < dataset.fps / 2:
                yield at_a_start(monitor, tick)
            yield monitor.camera_faults(tick, row - rows[0])[0]


def in_rooms(monitor: Monitor, plan: RunPlan, kind: str, task: str) -> Iterator[str]:
    for room in ROOMS:
        config = EnvConfig(type=kind, task=task, room=room, kwargs={"effects": False})
        environment = Environment(config, plan.features, None, None)
        with environment.make() as env:
            for seed in range(STARTS_IN_A_ROOM):
                tick = read_observation(environment.observe(env.reset(seed=seed)[0]), monitor.spec)
                text = at_a_start(monitor, tick)
                yield text and f"In {room}: {text}"


def main(arguments: list[str]) -> None:
    print("| Dataset | Observations | Refused | Why |\n|---|---|---|---|")
    for root, *simulator in (argument.split(",") for argument in arguments):
        plan = plan_for(root)
        spec = describe(VQBeT(plan.config.policy, plan.features))
        monitor = Monitor(spec, plan.features.space, lambda warning: None, force=False)
        texts = [*on_recordings(monitor, plan.split), *(in_rooms(monitor, plan, *simulator) if simulator else ())]
        causes = Counter(text.partition(". ")[0] for text in texts if text)
        why = "; ".join(f"{cause} ({n})" for cause, n in causes.most_common(3))
        print(f"| {Path(root).name} | {len(texts):,} | {causes.total()} | {why} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
