import json
import re
from pathlib import Path

import av
import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vqtrain import Policy
from vqtrain.cli.main import main
from vqtrain.evaluation import rollouts

from support import DEVICE, assert_same_weights, edit_json, load, metrics, saved, split_of, tiny, write_dataset


def results(folder="out"):
    return json.loads(Path(folder, "eval.json").read_text())


@pytest.fixture(scope="module")
def stateful(tmp_path_factory):
    """A dataset without cameras, and a run on it."""
    folder = tmp_path_factory.mktemp("stateful")
    root = write_dataset(folder / "data", [12, 9, 14, 11, 7], cameras={})
    assert main(tiny(root, folder / "run")) == 0
    return root, folder / "run"


class Counting(gymnasium.Env):
    """Rewards 1, 3 and 2 times its seed, and succeeds midway on even seeds."""

    action_space = gymnasium.spaces.Box(-0.5, 0.5, (2,))
    observation_space = gymnasium.spaces.Dict(
        {"arm": gymnasium.spaces.Dict({"joints": gymnasium.spaces.Box(0, 1, (3,))})}
    )

    def reset(self, *, seed=None, options=None):
        self.scale, self.n_steps = seed, 0
        return {"arm": {"joints": np.zeros(3)}, "clock": 0}, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.n_steps += 1
        info = {"is_success": self.n_steps == 2 and self.scale % 2 == 0}
        return (
            {"arm": {"joints": np.zeros(3)}, "clock": 0},
            self.scale * [1, 3, 2][self.n_steps - 1],
            False,
            False,
            info,
        )


gymnasium.register("tests/Counting-v0", Counting)


@pytest.mark.slow
def test_any_gymnasium_environment_is_scored_through_a_map(cli, stateful):
    flags = ["eval", f"--policy.path={stateful[1]}", "--env.type=tests/Counting-v0", "--output_dir=out"]
    assert "--env.episode_length" in cli(*flags, status=2)
    flags.append("--env.episode_length=3")
    assert "observes arm/joints, clock" in cli(*flags, status=2)
    cli(*flags, "--env.features_map={arm/joints: observation.state}", "--seed=8", "--eval.n_episodes=5")
    scores = results()
    assert [(episode["seed"], episode["success"]) for episode in scores["episodes"]] == [
        (n, n % 2 == 0) for n in range(8, 13)
    ]
    assert [scores[name] for name in ("n_episodes", "success_rate", "mean_max_reward", "mean_final_reward")] == [
        5,
        0.6,
        30,
        20,
    ]
    assert scores["success_interval"] == pytest.approx([0.2307, 0.8824], abs=1e-4)
    assert "Cannot make the environment" in cli(*flags, "--env.type=Nothing-v0", status=2)
    assert "takes actions in Discrete" in cli(*flags, "--env.type=CartPole-v1", status=2)


@given(st.integers(0, 10**6), st.integers(1, 99), st.data())
def test_groups_hold_each_seed_once_and_the_interval_holds_the_rate(first, n, data):
    assert [seed for group in rollouts.seed_groups(first, n) for seed in group] == list(range(first, first + n))
    successes = data.draw(st.integers(0, n))
    low, high = rollouts.wilson_interval(successes, n)
    assert 0 <= low <= successes / n <= high <= 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pusht", "pusht_keypoints"])
def test_pusht_runs_as_the_policy_needs_and_an_episode_depends_on_its_seed_alone(cli, real_data, name):
    env = ["--env.type=pusht", "--env.episode_length=12", "--eval.n_videos=1"]
    cli(*tiny(real_data / name, "run"), "--dataset.episodes=[0]", *env, "--eval.n_episodes=13", "--env_eval_freq=6")
    assert [line["step"] for line in metrics("run", evaluations=True)] == [6, 8]
    cli(
        "eval",
        "--policy.path=run",
        f"--policy.device={DEVICE}",
        *env,
        "--seed=1008",
        "--eval.n_episodes=3",
        "--output_dir=out",
    )
    assert results()["episodes"] == results("run")["episodes"][8:11]
    with av.open("out/videos/seed_1008.mp4") as video:
        assert len(list(video.decode(video=0))) == 13


@pytest.mark.slow
def test_rollouts_never_change_a_run_and_a_frequency_of_0_means_none(cli):
    for run, frequency in (("quiet", 0), ("busy", 3)):
        flags = [
            "--steps=8",
            "--batch_size=4",
            "--eval.n_episodes=2",
            "--policy.dropout=0.1",
            "--cudnn_deterministic=true",
        ]
        cli(*flags, f"--env_eval_freq={frequency}", f"--output_dir={run}", f"--policy.device={DEVICE}")
    assert_same_weights("quiet", "busy")
    assert [Path(run, "eval.json").exists() for run in ("quiet", "busy")] == [False, True]


@pytest.mark.slow
def test_held_out_errors_are_what_they_say(cli, stateful):
    root, run = stateful
    cli("eval", f"--policy.path={run}", f"--dataset.root={root}", "--output_dir=out")
    assert results()["held_out_episodes"] == [2]
    assert results()["held_out_error"] == pytest.approx(metrics(run, evaluations=True)[-1]["held_out_error"], rel=1e-4)

    held, training = load(root, episodes=[2]), load(root, exclude_episodes=[2])
    errors = []
    for row in range(len(held.state)):
        policy = Policy.from_pretrained(run, "cpu", temperature=0, limit_range=False, limit_speed=False)
        chunk = policy.predict_action_chunk({"observation.state": held.state[row]})
        for planned, recorded in zip(chunk, held.actions[row : row + 2], strict=False):
            guesses = [planned, training.actions.mean(0), held.state[row, 2]]
            errors.append([abs(guess - recorded) for guess in guesses])
    policy, mean, staying = np.mean(errors, axis=0)
    for joint, found in enumerate(results()["joints"]):
        assert [found["policy"], found["mean_action"]] == pytest.approx([policy[joint], mean[joint]], rel=1e-4)
    assert [joint["staying"] for joint in results()["joints"]] == [pytest.approx(staying[0]), None]

    cli("eval", f"--policy.path={run}", f"--dataset.root={root}", "--dataset.episodes=[0,1]", "--output_dir=out")
    assert results()["held_out_episodes"] == [0, 1]


@pytest.mark.slow
def test_the_report_is_one_file_and_users_text_stays_text(cli, tmp_path, report):
    root = write_dataset(tmp_path / "data", [6] * 5, numbers={"action": np.repeat([[0.0], [1.0]], 15, axis=0)})
    edit_json(root / "meta/info.json", lambda info: info["features"]["action"].update(names=["<b>$\\nope$"]))
    cli(
        *tiny(root, "run", steps=210),
        "--job_name=<script>alert(1)</script>",
        # Long enough for the codes that were revived last to fall out of use.
        "--policy.n_vqvae_training_steps=200",
        "--policy.vqvae_n_embed=40",
    )
    page = Path("run/report.html").read_text()
    assert not re.search("<script|<b>", page)
    assert "&lt;b&gt;" in page
    assert all(
        heading in page
        for heading in ("Phase 1", "Phase 2", "Codes", "Predicted and", "policy sees", "Config", "has collapsed")
    )
    sources = re.findall(r'(?:src|href)="([^",]*)', page.replace('<a href="check.html"', ""))
    assert set(sources) == {"data:image/png;base64", "data:video/mp4;base64"}


@pytest.mark.slow
def test_the_report_is_kept_current_during_the_run(cli, toy, monkeypatch):
    monkeypatch.setattr("vqtrain.evaluation.report._SECONDS_BEFORE_FIRST_REFRESH", 0)
    steps = []
    monkeypatch.setattr(
        "vqtrain.evaluation.report.Report._page", lambda self, model, lines, step: steps.append(step) or ""
    )
    cli(*tiny(toy, "run"))
    assert (steps[0], steps[-1]) == (1, 8)


@pytest.mark.slow
def test_other_episodes_than_the_runs_are_not_passed_off_as_held_out(cli, stateful):
    flags = ["eval", f"--policy.path={stateful[1]}", f"--dataset.root={stateful[0]}"]
    assert "look too low" not in cli(*flags)
    assert "look too low" in cli(*flags, "--dataset.exclude_episodes=[0]")


def test_each_of_several_datasets_gives_its_share_of_the_held_out_episodes(tmp_path):
    roots = [write_dataset(tmp_path / str(n), [2] * n, cameras={}) for n in (20, 5, 1)]
    assert split_of(load(roots), 0.19).held_out == [1, 6, 12, 17, 21]


@pytest.mark.slow
def test_every_policy_that_is_rolled_out_is_saved(cli):
    rollouts = ["--env_eval_freq=7", "--eval.n_episodes=1", "--eval.n_videos=0", "--env.episode_length=5"]
    cli("--steps=16", "--policy.n_vqvae_training_steps=4", "--output_dir=run", *rollouts)
    assert saved("run") == [4, 7, 14, 16]
