"""What a run and an evaluation record about themselves, comparing them, and the caches."""

import csv
import gc
import json
from importlib.metadata import version
from pathlib import Path

import gymnasium
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

import vqtrain
from vqtrain.data.frames.pack import Pack
from vqtrain.demo.task import Detour

from support import metrics, tiny

pytestmark = pytest.mark.slow


def test_every_start_and_resume_records_its_versions(cli, toy):
    cli(*tiny(toy, "run"))
    cli("--resume=true", "--output_dir=run", "--steps=9")
    launches = [json.loads(line) for line in Path("run/provenance.jsonl").read_text().splitlines()]
    assert [launch["first_step"] for launch in launches] == [1, 9]
    assert {launch["versions"]["torch"] for launch in launches} == {version("torch")}


def test_an_evaluation_records_its_policy_step_environment_and_info(cli, monkeypatch):
    step = Detour.step

    def with_metrics(env, action):
        *results, info = step(env, action)
        return *results, info | {"clearance": 0.25, "note": "text", "broken": float("nan")}

    monkeypatch.setattr(Detour, "step", with_metrics)
    cli("--steps=8", "--batch_size=4", "--eval.n_episodes=2", "--eval.n_videos=0", "--output_dir=run")
    scores = vqtrain.evaluate(
        "run", env={"type": "demo", "episode_length": 5}, eval={"n_episodes": 2}, output_dir="out"
    )
    for results in (scores, json.loads(Path("run/eval.json").read_text())):
        origin = results["provenance"]
        assert (origin["policy"], origin["step"], origin["env"]["type"]) == ("run", 8, "demo")
        assert origin["versions"]["gymnasium"] == gymnasium.__version__
        assert results["mean_info"]["clearance"] == results["episodes"][0]["info"]["clearance"] == 0.25
        assert not {"note", "broken"} & set(results["mean_info"])
    assert scores["provenance"]["env"]["episode_length"] == 5


def test_checkpoints_and_evaluations_are_compared_and_text_stays_text_in_the_csv(cli, toy):
    formula = '=HYPERLINK("x", "größer")'
    cli(*tiny(toy, "run"), "--save_freq=5", "--policy.n_vqvae_training_steps=2")
    cli(*tiny(toy, "@other"), f"--job_name={formula}", "--seed=7")
    cli("eval", "--policy.path=run/checkpoints/000005", f"--dataset.root={toy}", "--output_dir=scored")
    at_5, at_8 = (line["chunk_error"] for line in metrics("run", evaluations=True))

    found = vqtrain.compare(["run/checkpoints/000005", "run/checkpoints/last", "scored", "scored/eval.json"])
    assert found["scores"]["step"] == [5, 8, 5, 5]
    assert found["scores"]["chunk_error"] == pytest.approx([at_5, at_8, at_5, at_5])

    cli("compare", "run", "@other", "--csv=table.csv")
    with open("table.csv", encoding="utf-8-sig", newline="") as file:
        first, second = csv.DictReader(file)
    assert (second["run"], second["job_name"], second["seed"]) == ("'@other", f"'{formula}", "7")
    assert float(first["chunk_error"]) == at_8
    assert "holds no scores" in cli("compare", "run", "run/train_config.json", status=2)


def test_a_tracker_gets_the_hyperparameters_and_the_held_out_scores(cli, toy):
    cli(*tiny(toy, "run"), "--tensorboard.enable")
    events = EventAccumulator("run/tensorboard").Reload()
    content = events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    assert parse_session_start_info_plugin_data(content).hparams["policy.gpt_hidden_dim"].number_value == 16
    assert str(toy).encode() not in content
    [scores] = metrics("run", evaluations=True)
    assert events.Scalars("eval/chunk_error")[0].value == pytest.approx(scores["chunk_error"])
    assert events.Scalars("eval/joints/action[1]/policy")[0].value == pytest.approx(scores["joints"][1]["policy"])


def test_the_caches_are_measured_and_cleared_but_for_a_users_files_and_those_in_use(cli, toy, empty_cache):
    cli("check", f"--dataset.root={toy}")
    [path] = empty_cache.glob("frames/*.rgb")
    assert f"{path.stat().st_size / 1e6:.1f} MB  decoded" in cli("cache")
    user_files = [empty_cache / "notes.txt", empty_cache / "frames/holiday.rgb"]
    for file in user_files:
        file.write_text("mine")
    in_use = Pack(path)
    assert "a run is using it" in cli("cache", "clear")
    del in_use
    gc.collect()
    cli("cache", "clear")
    assert {file for file in empty_cache.rglob("*") if file.is_file() and file.name != ".lock"} == set(user_files)
    assert "cache clear" in cli("cache", "--clear", status=2)
