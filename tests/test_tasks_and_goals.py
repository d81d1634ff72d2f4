"""One policy for several tasks, told by a sentence or by a goal, in closed loop and in every way of running it."""

import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from vqtrain import Policy
from vqtrain.cli.main import main
from vqtrain.control import wire
from vqtrain.control.description import describe
from vqtrain.control.session import Session
from vqtrain.errors import UsageError
from vqtrain.learning.perturbation import StatePerturbation
from vqtrain.policy.weights import load_model

from support import (
    CAMERA,
    PROJECT,
    arm,
    assert_same_weights,
    frame_numbers,
    load,
    metrics,
    name_tasks,
    outcomes,
    ranks,
    tiny,
    write_dataset,
)
from support.exports import onnx_policy

LEFT, RIGHT, LIFT = arm.TASKS


@pytest.fixture(scope="module")
def swinging(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swinging")
    root, run = arm.write_swings(folder / "data"), folder / "run"
    assert main([f"--dataset.root={root}", f"--output_dir={run}", *arm.QUICK]) == 0
    return root, run


@pytest.mark.slow
def test_it_does_what_it_is_told_and_without_a_word_moves_only_by_force(swinging, capsys):
    policy = Policy.from_pretrained(swinging[1], "cpu", temperature=1)
    assert policy.tasks == [LEFT, RIGHT]
    assert [arm.sides(policy, task=task) for task in (LEFT, " swing  RIGHT", [LEFT] * 20)] == [{-1}, {1}, {-1}]
    assert arm.sides(policy, task="swing_right") == {1}
    assert not capsys.readouterr().err
    with pytest.raises(UsageError, match="No task is given"):
        arm.sides(policy)
    forced = Policy.from_pretrained(swinging[1], "cpu", temperature=1, force=True)
    assert arm.sides(forced) == arm.sides(forced, task="") >= {-1, 1}
    assert capsys.readouterr().err.count("No task is given") == 1
    with pytest.raises(UsageError, match=r"nearest known: 'Swing right\.'"):
        arm.sides(policy, task="swing rihgt")
    with pytest.raises(UsageError, match="must be a sentence"):
        arm.sides(policy, task=3)


def test_a_policy_of_one_task_ignores_the_key(cli, tmp_path):
    cli(*tiny(arm.write_swings(tmp_path / "data", [LEFT], 2), "run"))
    policy = Policy.from_pretrained("run", "cpu")
    assert (policy.tasks, policy.select_action({arm.STATE: arm.HOME, "task": 3}).shape) == ([], (3,))


@pytest.mark.slow
def test_scores_are_given_by_task_on_the_episodes_that_the_run_held_out(cli, swinging):
    root, run = swinging
    assert repr(RIGHT) in cli("eval", f"--policy.path={run}", f"--dataset.root={root}", "--output_dir=out")
    scores = json.loads(Path("out/eval.json").read_text())
    assert scores["held_out_episodes"] == [4, 5]
    assert [task["task"] for task in scores["tasks"]] == [LEFT, RIGHT]
    assert scores["tasks"] == metrics(run, evaluations=True)[-1]["tasks"]
    assert "Swing right." in (run / "report.html").read_text()


@pytest.mark.slow
def test_onnx_and_the_server_take_the_task(cli, swinging):
    assert repr(RIGHT) in cli("export", f"--policy.path={swinging[1]}", "--format=onnx", "--output_dir=out")
    assert [arm.sides(onnx_policy("out"), 2, task=task) for task in (LEFT, RIGHT)] == [{-1}, {1}]
    model = load_model(swinging[1])
    for task, side in ((LEFT, -1), (RIGHT, 1)):
        session, state = Session(model, describe(model)), arm.HOME
        for _ in range(8):
            for action in wire.unpack(session.answer(wire.pack({arm.STATE: state, "prompt": task})))["actions"]:
                state = state + arm.LAG * (action - state)
        assert side * state[0] > 12


@pytest.mark.slow
def test_a_fine_tune_adds_a_task_and_keeps_the_old_ones(cli, swinging, tmp_path):
    roots = [str(arm.write_swings(tmp_path / "lifts", [LIFT])), str(swinging[0])]
    cli(f"--policy.path={swinging[1]}", f"--dataset.root={json.dumps(roots)}", "--output_dir=run", *arm.QUICK)
    policy = Policy.from_pretrained("run", "cpu", temperature=0)
    assert [(task, *arm.sides(policy, 1, task=task)) for task in policy.tasks] == list(arm.TASKS.items())
    cli(f"--policy.path={swinging[1]}", f"--dataset.root={roots[0]}", "--output_dir=alone", "--steps=2")
    assert Policy.from_pretrained("alone", "cpu").tasks == [LEFT, RIGHT, LIFT]


@pytest.mark.slow
def test_a_policy_of_format_1_learns_tasks_in_a_fine_tune(cli):
    release = PROJECT / "tests/releases/format_1"
    root = Path(shutil.copytree(release / "data", "data"))
    name_tasks(root, [[LEFT, RIGHT][episode % 2] for episode in load(root).episodes])
    cli(f"--policy.path={release / 'defaults'}", f"--dataset.root={root}", "--output_dir=run", "--steps=2")
    assert Policy.from_pretrained("run", "cpu").tasks == [LEFT, RIGHT]


class Swing(gymnasium.Env):
    """Succeeds on the right."""

    action_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))
    observation_space = gymnasium.spaces.Dict({"agent_pos": action_space})

    def reset(self, *, seed=None, options=None):
        self.state = arm.HOME
        return {"agent_pos": self.state}, {}

    def step(self, action):
        self.state = self.state + arm.LAG * (action - self.state)
        return {"agent_pos": self.state}, 0, False, False, {"is_success": self.state[0] > 12}


gymnasium.register("tests/Swing-v0", Swing, max_episode_steps=40)
ROLL_OUT = ["--env.type=tests/Swing-v0", "--eval.n_episodes=10"]


@pytest.mark.slow
def test_rollouts_are_told_their_task(cli, swinging):
    flags = ["eval", f"--policy.path={swinging[1]}", *ROLL_OUT]
    assert "success rate 100.0%" in cli(*flags, f"--eval.task={RIGHT}")
    assert "success rate 0.0%" in cli(*flags, f"--eval.task={LEFT}")
    assert "does not know the task" in cli(*flags, "--eval.task=dance", status=2)


@pytest.mark.slow
def test_a_goal_alone_tells_the_way(cli, swinging):
    data = f"--dataset.root={swinging[0]}"
    assert "not among the states" in cli(data, "--policy.goal_keys=[nothing]", status=2)
    flags = ["--output_dir=run", f"--policy.goal_keys=[{arm.STATE}]", *ROLL_OUT, f"--eval.task={RIGHT}"]
    assert "success rate 100.0%" in cli(data, *arm.QUICK, *flags)
    assert "success rate 0.0%" in cli("eval", "--policy.path=run", data, *ROLL_OUT, f"--eval.task={LEFT}")
    assert "with --dataset.root" in cli("eval", "--policy.path=run", *ROLL_OUT, status=2)

    cli("export", "--policy.path=run", "--format=onnx", "--output_dir=out")
    for policy in (Policy.from_pretrained("run", "cpu"), onnx_policy("out")):
        goals = [{f"goal.{arm.STATE}": np.tile([pan, 12, 10], (2, 1))} for pan in (-40, 40)]
        assert [arm.sides(policy, 2, **goal) for goal in goals] == [{-1}, {1}]
        with pytest.raises(ValueError, match=r"lacks \['goal"):
            arm.sides(policy)


@pytest.mark.slow
def test_goal_noise_blurs_the_goal_alone(cli, swinging, monkeypatch):
    sizes, draw = [], StatePerturbation.draw
    monkeypatch.setattr(StatePerturbation, "draw", lambda *a: sizes.append((d := draw(*a)).std(axis=(0, 1))) or d)
    flags = [f"--policy.goal_keys=[{arm.STATE}]", "--policy.state_noise=0", "--policy.state_push=0"]
    cli("check", f"--dataset.root={swinging[0]}", *flags, "--policy.goal_noise=0.5")
    assert (sizes[0] > 0).tolist() == [False] * 3 + [True] * 3


def test_a_cameras_goal_is_its_episodes_last_image(tmp_path):
    dataset = load(write_dataset(tmp_path, [2, 3]))
    dataset = dataset.with_goals([CAMERA, arm.STATE])
    assert list(map(frame_numbers, dataset.images_at(np.arange(5)))) == [[0, 1, 2, 3, 4], [1, 1, 4, 4, 4]]
    np.testing.assert_array_equal(dataset.state[:, 3:], dataset.state[[1, 1, 4, 4, 4], :3])


@pytest.mark.slow
def test_with_tasks_and_goals_two_ranks_resume_exactly_and_other_tasks_are_refused(cli, tmp_path):
    root = name_tasks(write_dataset(tmp_path / "data", [6] * 6), [LEFT, RIGHT] * 3)
    told = ["--policy.use_tasks=true", f"--policy.goal_keys=[{CAMERA}]", "--save_freq=5", "--resume=true"]
    for run in ("whole", "resumed"):
        with ranks(2, [*tiny(root, run, device="cpu"), *told]) as processes:
            assert outcomes(processes)[0] == [0, 0]
        if run == "whole":
            shutil.copytree("whole", "resumed", symlinks=True, ignore=shutil.ignore_patterns("000008", "finished*"))
    assert_same_weights("whole", "resumed")
    assert load_model("resumed").task.vectors.abs().sum(dim=1).all()
    name_tasks(root, [LEFT] * 3 + [RIGHT] * 3)
    assert "not the data that the run began with" in cli("--resume=true", "--output_dir=whole", "--steps=9", status=2)
