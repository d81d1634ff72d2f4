"""Each guide's commands, in order and on less data. They must print what the guide shows.

with_lerobot/ runs `lerobot-rollout`, control/test_ros.py runs the node, and test_gpu_check.py runs that check.
"""

import io
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from support import PROJECT, edit_table, finish, so101, torchrun
from support.bags import write_reaching_bags
from support.guides import GUIDES, Step, steps_of
from support.recordings import recording

COMMANDS = ("check", "eval", "export", "trials", "view", "compare", "--version")
# These need a program or hardware that the tests lack, so the guides show no output for them.
NEVER_RUN = {"ros2", "accelerate", "--nnodes=2"}
RUN_ELSEWHERE = {"lerobot-rollout", "ros", "onnx_policy.ros", "gpu-check"}
SHORT = ["--steps=40", "--policy.device=cpu"]


def run(cli, command):
    program, *arguments = command
    if program == "pip":  # CI has installed it.
        return ""
    if program == "python":
        fewer = ["6" if argument == "50" else argument for argument in arguments[1:]]
        return finish([sys.executable, PROJECT / arguments[0], *fewer])
    if program == "torchrun":
        return finish([*torchrun(2), *arguments[1:], *SHORT])
    assert program == "vqtrain"
    if arguments[0] == "eval":
        return cli(*arguments, "--eval.n_episodes=2", "--env.episode_length=10")
    return cli(*arguments) if arguments[0] in COMMANDS else cli(*arguments, "--steps=40")


def assert_steps_print_what_is_shown(cli, steps):
    runnable = [step for step in steps if not (NEVER_RUN | RUN_ELSEWHERE) & set(step.commands[0])]
    assert runnable
    for step in runnable:
        step.assert_printed("\n".join(run(cli, command) for command in step.commands))


@pytest.mark.parametrize("guide", sorted(page.name for page in GUIDES.glob("*.md")))
def test_every_command_that_can_be_run_is_followed_by_its_output(guide):
    steps = steps_of(guide)
    assert steps
    assert [step for step in steps if not step.shown and not NEVER_RUN & set(step.commands[0])] == []


def test_only_numbers_spaces_and_omitted_text_may_differ():
    step = Step([], ["  data  a: 1,200 timesteps ... in 0:00:09"])
    step.assert_printed("first\ndata a: 7 timesteps at 3 fps in 1:02:03\nlast")
    with pytest.raises(AssertionError):
        step.assert_printed("data a: 7 rows at 3 fps in 1:02:03")


@pytest.mark.slow
def test_a_first_policy(cli):
    *with_a_robot, record, evaluate = steps_of("first-policy.md")
    assert_steps_print_what_is_shown(cli, [record, *with_a_robot, evaluate])
    assert len(list(Path("outputs/rollouts/videos").iterdir())) == 2


def record_three_tries():
    """In the second, the elbow is stuck."""
    policy = recording("outputs/my_run")
    for seed, elbow_lag in enumerate([so101.LAG, 0, so101.LAG]):
        policy.reset(seed=seed)
        state = so101.HOME
        lag = np.array([so101.LAG, so101.LAG, elbow_lag, so101.LAG, so101.LAG, so101.LAG])
        for _ in range(80):
            action = policy.select_action({"observation.state": state, so101.CAMERA: so101.view(state, so101.GOAL)})
            state = state + lag * (action - state)
    policy.close()


@pytest.mark.slow
def test_improving_a_policy(cli, monkeypatch):
    so101.write_recordings(Path("my_dataset"))
    cli("--dataset.root=my_dataset", "--output_dir=outputs/my_run", "--steps=300")
    record_three_tries()
    for table in so101.write_recordings(Path("corrections_1"), 3, seed=1).glob("data/*/*"):
        edit_table(table, lambda columns: columns.update(intervention=[True] * len(columns["action"])))
    monkeypatch.setattr("sys.stdin", io.StringIO("y\nn\ny\nq\ny\nn\ny\nq\n"))
    assert_steps_print_what_is_shown(cli, steps_of("improve-a-policy.md"))


@pytest.mark.slow
def test_ros(cli):
    write_reaching_bags(Path("my_bags"))
    assert_steps_print_what_is_shown(cli, steps_of("ros.md"))


@pytest.mark.slow
def test_several_gpus_on_the_cpu(cli, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    so101.write_recordings(Path("my_dataset"), 10)
    assert_steps_print_what_is_shown(cli, steps_of("gpus.md"))


@pytest.mark.slow
def test_moving_from_lerobot(cli):
    so101.write_recordings(Path("my_dataset"), 10)
    assert_steps_print_what_is_shown(cli, steps_of("from-lerobot.md"))


@pytest.mark.slow
@pytest.mark.parametrize("number", range(4))
def test_extending(number):
    """In a process of its own, so that nothing stays registered."""
    examples = re.findall(r"```python\n(.*?)```", (GUIDES / "extending.md").read_text(), re.DOTALL)
    Path("my_parts.py").write_text(examples[number])
    so101.write_recordings(Path("my_dataset"), 6)
    step = steps_of("extending.md")[number]
    step.assert_printed(finish([sys.executable, "-m", *step.commands[0], "--steps=8"], env={"PYTHONPATH": "."}))
