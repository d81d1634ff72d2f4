"""What a run teaches beyond the recorded actions: outlines and perturbations."""

import numpy as np
import pytest
import torch

from vqtrain.config.commands import DatasetConfig
from vqtrain.config.policy import PolicyConfig
from vqtrain.evaluation.heading import DirectionScorer
from vqtrain.learning.batches import Batches
from vqtrain.learning.curriculum import Curriculum
from vqtrain.learning.future_states import FutureStates

from support import arm, load, split_of, write_episodes

PLACES = np.random.default_rng(0).uniform(-1, 1, 20)


def fetch(place, random):
    """Move over an object, go down, wait while the gripper closes, and go up. Each part has a random speed."""
    times = np.cumsum([0, *random.integers(10, 40, 4)])
    corners = np.array([[0, 1], [place, 1], [place, 0], [place, 0], [place, 2]])
    actions = np.stack([np.interp(np.arange(times[-1]), times, column) for column in corners.T], axis=1)
    return {"action": actions, arm.STATE: np.vstack([actions[:1], actions[:-1]])}


@pytest.fixture
def fetches(tmp_path):
    random = np.random.default_rng(1)
    return load(write_episodes(tmp_path / "data", [fetch(place, random) for place in PLACES]))


def outlines_of(dataset):
    return FutureStates(Curriculum.of(split_of(dataset, 0), DatasetConfig(), PolicyConfig()), by_task=False)


def test_an_outline_tells_where_the_object_lay_and_not_the_pace(fetches):
    at_first = outlines_of(fetches)[np.array([rows.start for rows in fetches.episodes.values()])]
    assert np.corrcoef(at_first[:, 3, 0], PLACES)[0, 1] > 0.99
    # Every episode has the same heights, though at other times.
    assert np.nan_to_num(at_first[..., 1]).std() < 0.5 * np.nan_to_num(at_first[..., 0]).std()


def test_an_outline_leaves_out_what_is_past(fetches):
    rows = fetches.episodes[0]
    known = np.isfinite(outlines_of(fetches)[np.array(rows)][..., 0]).sum(axis=1)
    assert (np.diff(known) <= 0).all()
    assert known[0] > 5
    assert known[-1] in (1, 2)


def test_the_persons_own_actions_have_a_perfect_heading(fetches):
    split, rows = split_of(fetches, 0.2), np.arange(len(fetches.actions))
    recorded = fetches.actions[np.minimum(rows[:, None] + np.arange(16), fetches.stretch_bounds(rows)[1][:, None])]
    compass = DirectionScorer(split, 16)
    assert compass.scores(rows, recorded, recorded)["heading"] > 0.97
    assert compass.scores(rows, 2 * recorded[:, :1] - recorded, recorded)["heading"] < -0.9


@pytest.fixture
def shown(monkeypatch):
    """The batches of a run's second phase."""
    seen, on_host = [], Batches.gather

    def spy(self, step, n_samples_before, observes):
        batches = on_host(self, step, n_samples_before, observes)
        seen.extend(batches if observes else [])
        return batches

    monkeypatch.setattr(Batches, "gather", spy)
    return seen


def test_a_state_perturbation_goes_across_the_path_and_not_along_it(cli, tmp_path, shown):
    along = np.linspace(0, 1, 40)[:, None] * [1, -3]
    root = write_episodes(tmp_path / "data", [{"action": along + along[1], arm.STATE: along}] * 4)
    cli(f"--dataset.root={root}", "--output_dir=run", *arm.QUICK, "--steps=8", "--policy.state_noise=0")
    perturbations = torch.cat([batch.draws["state_noise"][:, -1] for batch in shown]) / torch.tensor([1, -3])
    assert perturbations.sum(dim=1).std() < 0.1 * perturbations.diff(dim=1).std()
