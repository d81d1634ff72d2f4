"""The default encoder, through the command: its robustness, its verdict, and how its augmented images are sampled."""

import re
from concurrent.futures import wait
from pathlib import Path

import numpy as np
import pytest
import torch

from vqtrain import Policy
from vqtrain.cli.main import main
from vqtrain.evaluation import held_out, saliency, scores, verdict
from vqtrain.learning.feature_cache import schedule
from vqtrain.learning.feature_cache.features import CachedFeatures
from vqtrain.policy.weights import load_model

from support import arm, assert_same_weights, load, metrics, name_tasks, split_of, table, tiny, weights

pytestmark = pytest.mark.slow

FLAGS = [*arm.QUICK, "--steps=700", "--batch_size=32", "--dataset.eval_split=0.2"]


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blocks")
    root, run = table.write_table(folder / "data", n_episodes=60), folder / "run"
    assert main([f"--dataset.root={root}", f"--output_dir={run}", *FLAGS]) == 0
    return root, run


def with_a_mug(frame):
    frame[30:38, 10:17] = (40, 180, 60)
    return frame


def warnings_of(errors):
    return " ".join(map(str, verdict.judge(errors).reasons))


def test_it_goes_to_the_named_block_in_scenes_that_it_never_saw(blocks):
    scenes = {
        "home": {},
        "light": {"change": lambda frame: (frame * [0.75, 0.7, 0.65]).astype(np.uint8)},
        "bump": {"shift": (2, -1)},
        "clutter": {"change": with_a_mug},
        "cloth": {"cloth": (60, 130, 110)},
    }
    policy = Policy.from_pretrained(blocks[1], "cpu")
    rates = {name: table.arrivals(policy, **scene) for name, scene in scenes.items()}
    assert min(rates.values()) >= 0.8, rates


def test_its_verdict_says_that_it_follows_its_task_and_knows_the_way(blocks):
    errors = metrics(blocks[1], evaluations=True)[-1]
    assert errors["heading"] > max(0.9, errors["lookup_heading"])
    assert scores.headline(errors).startswith("heading")
    page = (blocks[1] / "report.html").read_text()
    assert not re.search("follows its task|different lighting", warnings_of(errors))
    assert "<td>different lighting</td>" in page
    assert {"Where it looks", "Where the objects were"} <= set(re.findall('alt="(.*?)"', page))


def test_the_verdict_warns_of_a_policy_that_ignores_its_task(blocks):
    model = load_model(blocks[1])
    model.task.vectors.data.zero_()
    model.cameras[0].task_gains.data.zero_()
    assert "almost ignores its task" in warnings_of(held_out.measure(model, split_of(load(blocks[0]), 0.2, True)))


def test_the_verdict_warns_of_a_policy_that_needs_the_scene_as_it_was(cli, blocks):
    data = [f"--dataset.root={blocks[0]}", f"--dataset.tasks=[{table.SENTENCES[0]}]"]
    Path("stored.yaml").write_text("policy: {vision_backbone: foreground}")  # It subtracts the usual scene.
    cli(*data, "--output_dir=run", *FLAGS, "--steps=400", "--config_path=stored.yaml")
    assert re.search(
        "not robust to.*different lighting.*a different tablecloth", warnings_of(metrics("run", evaluations=True)[-1])
    )


def test_the_report_shows_it_looking_at_the_blocks(blocks):
    split = split_of(load(blocks[0]), 0.2, True)
    starts = np.array([split.dataset.episodes[episode].start for episode in split.held_out])
    weights = saliency.influence(load_model(blocks[1]), split, starts)[0].square().numpy()
    places = np.array([table.blocks(episode) for episode in split.held_out])
    pixels = np.stack(np.indices(weights.shape[1:])[::-1], axis=-1)
    is_near = (np.abs(pixels - places[:, :, None, None]).max(axis=-1) < 7).any(axis=1)
    # The share of all the saliency, since its single highest pixel depends on the CPU's rounding.
    shares = (weights * is_near).sum(axis=(1, 2)) / weights.sum(axis=(1, 2))
    assert shares.mean() > 2 * is_near.mean()


def test_the_report_shows_every_place_where_a_block_lay(blocks):
    split = load(blocks[0], episodes=[0, 1, 2, 3, 4, 5]).holding_out([5])
    overlay = saliency.where_objects_lay(split)[0][0].astype(int)
    for episode in split.training:
        for x, y in table.blocks(episode).round().astype(int):
            assert np.abs(overlay[y, x] - [table.RED, table.BLUE]).max(axis=1).min() < 10
    assert np.abs(overlay[36, 32] - (150, 130, 100)).max() < 10


def test_a_fine_tune_keeps_the_frozen_parts_and_learns_a_new_task(cli, blocks, tmp_path):
    root = name_tasks(table.write_table(tmp_path / "data", n_episodes=6), [table.SENTENCES[0], "Go to the other."] * 3)
    cli(f"--policy.path={blocks[1]}", f"--dataset.root={root}", "--output_dir=tuned", "--steps=5", "--batch_size=8")
    before, after = weights(blocks[1]), weights("tuned")
    frozen = [name for name in before if re.search(r"model:cameras\.0\.(trunk|aligner|feature)", name)]
    assert len(frozen) > 20
    assert [name for name in frozen if not torch.equal(before[name], after[name])] == []
    assert after["model:cameras.0.task_gains"][3].ne(after["model:cameras.0.task_gains"][0]).any()


@pytest.fixture
def encoded_keys(monkeypatch):
    keys, encode = [], CachedFeatures._encode
    monkeypatch.setattr(CachedFeatures, "_encode", lambda self, group: keys.extend(group) or encode(self, group))
    return keys


def test_samples_with_a_history_of_images_share_their_encoding_and_resume_exactly(cli, toy, encoded_keys):
    flags = [*tiny(toy, "straight", steps=10), "--policy.token_layout=per_input", "--policy.n_obs_steps=3"]
    cli(*flags, "--save_freq=5")
    n_samples = 8 * 4
    assert len(set(encoded_keys)) == len(encoded_keys) <= 1.5 * n_samples
    cli(*flags, "--output_dir=branch", "--resume=true", "--checkpoint_path=straight/checkpoints/000005")
    assert_same_weights("straight", "branch")


def test_a_run_of_many_rounds_resumes_exactly_and_encodes_each_sample_once(cli, toy, monkeypatch, encoded_keys):
    monkeypatch.setattr(schedule, "_MIN_SAMPLES", 60)
    monkeypatch.setattr(schedule, "_MAX_BYTES", 70_000)
    flags = [*tiny(toy, "straight", steps=30), "--batch_size=5", "--save_freq=17"]
    assert "The first 4 of every 8 steps also prepare images" in cli(*flags)
    assert sorted(key.augmentation for key in encoded_keys) == list(range(60))
    cli(*flags, "--output_dir=branch", "--resume=true", "--checkpoint_path=straight/checkpoints/000017")
    assert_same_weights("straight", "branch")


@pytest.mark.slow
def test_a_spare_core_encodes_the_next_round_and_changes_no_result(cli, toy, monkeypatch):
    monkeypatch.setattr(schedule, "_MIN_SAMPLES", 60)
    monkeypatch.setattr(schedule, "_MAX_BYTES", 70_000)
    waited_for, add, start = [], CachedFeatures._add, CachedFeatures._start_prefetch

    def noting(self, groups):
        waited_for.extend(groups.ravel().tolist())
        add(self, groups)

    def to_the_end(self):
        start(self)
        wait(self._prefetch._running)

    flags = [*tiny(toy, "ahead", steps=30), "--batch_size=5", "--save_freq=17"]
    torch.set_num_threads(2)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(CachedFeatures, "_add", noting)
            patch.setattr(CachedFeatures, "_start_prefetch", to_the_end)
            cli(*flags)
        assert torch.get_num_threads() == 2
        cli(*flags, "--output_dir=branch", "--resume=true", "--checkpoint_path=ahead/checkpoints/000017")
        monkeypatch.setattr(CachedFeatures, "_start_prefetch", lambda self: None)
        cli(*flags, "--output_dir=behind")
    finally:
        torch.set_num_threads(1)
    assert sorted(waited_for) == list(range(20))
    assert_same_weights("ahead", "branch")
    assert_same_weights("ahead", "behind")


def test_the_eta_counts_each_image_that_is_still_to_be_encoded(cli, toy, monkeypatch):
    monkeypatch.setattr(schedule, "_MIN_SAMPLES", 60)
    monkeypatch.setattr(schedule, "_MAX_BYTES", 70_000)
    n_left, seconds = [], CachedFeatures.encoding_seconds

    def an_hour_per_image(self):
        spent, to_come = seconds(self)
        n_left.append(round(60 * to_come / (spent + to_come)))
        return 3600 * (60 - n_left[-1]), 3600 * n_left[-1]

    monkeypatch.setattr(CachedFeatures, "encoding_seconds", an_hour_per_image)
    printed = cli(*tiny(toy, "run", steps=30), "--batch_size=5", "--log_freq=1")
    assert n_left == [40] * 8 + [20] * 8 + [0] * 7
    assert re.search(r"transformer 16/30  ETA 20:00:00", printed)


def test_a_resume_with_a_larger_batch_continues_through_the_cached_samples(cli, toy, monkeypatch):
    cli(*tiny(toy, "run", steps=12), "--policy.n_vqvae_training_steps=6", "--save_freq=7")
    shown, take = [], CachedFeatures.take
    monkeypatch.setattr(CachedFeatures, "take", lambda self, numbers: shown.extend(numbers) or take(self, numbers))
    cli("--resume=true", "--checkpoint_path=run/checkpoints/000007", "--output_dir=wider", "--batch_size=16")
    assert len(set(shown[: 5 * 16])) == 5 * 16  # The rest are shown to the status.


def test_data_of_one_task_is_not_scored_on_following_the_task(blocks):
    split = split_of(load(blocks[0], tasks=[table.SENTENCES[0]]), 0.2)
    assert "start_error" not in held_out.measure(load_model(blocks[1]), split, in_changed_scenes=False)


def test_without_the_weights_a_run_is_refused_with_the_flag_that_needs_none(cli, toy, hub):
    remedy = "--policy.pretrained_backbone_weights=null"
    assert remedy in cli(*tiny(toy, "run"), status=2)
    assert "needs pretrained weights" in cli(*tiny(toy, "run"), remedy, "--policy.vision_backbone=frozen", status=2)
    cli(*tiny(toy, "run"), remedy)
    assert load_model("run").config.vision_backbone == "small"


def test_a_policy_needs_no_download_to_act_or_resume(cli, toy, request):
    cli(*tiny(toy, "run"))
    server = request.getfixturevalue("hub")
    cli(*tiny(toy, "run", steps=10), "--resume=true")
    assert Policy.from_pretrained("run", "cpu").fps == 10
    assert not Path("hub").exists(), server
