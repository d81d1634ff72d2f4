"""The public functions do what the commands do."""

import json
import shutil
import statistics
import sys
from pathlib import Path

import pytest

from vqtrain import Policy, TrainConfig, check_dataset, compare, evaluate, export_policy, train
from vqtrain.cli.main import train_config

from support import DEVICE, SMALL_MODEL, assert_same_weights, edit_table, finish, metrics, saved, tiny, write_dataset


def content(path):
    return json.loads(Path(path).read_text())


def test_load_takes_a_recipe_a_file_or_a_dict_then_overrides():
    wanted = train_config(["--config_path=pusht_keypoints", "--steps=3000", "--policy.dropout=0"])
    assert TrainConfig.load("pusht_keypoints", steps=3000, policy={"dropout": 0}) == wanted
    Path("c.yaml").write_text("steps: 5\npolicy: {dropout: 0.5, gpt_n_layer: 7}")
    for source in (Path("c.yaml"), {"steps": 5, "policy": {"dropout": 0.5, "gpt_n_layer": 7}}):
        config = TrainConfig.load(source, policy={"dropout": 0})
        assert (config.steps, config.policy.dropout, config.policy.gpt_n_layer) == (5, 0, 7)
    with pytest.raises(ValueError, match="Did you mean --steps"):
        TrainConfig.load("demo", stesp=3)


def test_a_group_may_be_a_dict_and_a_misspelt_field_is_refused():
    config = TrainConfig(dataset={"root": "data", "image_transforms": {"enable": True}})
    assert (config.dataset.root, config.dataset.image_transforms.enable) == ("data", True)
    with pytest.raises(AttributeError, match="Did you mean n_action_steps"):
        config.policy.n_acton_steps = 2
    with pytest.raises(ValueError, match="Did you mean root"):
        TrainConfig(dataset={"rot": "data"})


@pytest.mark.slow
@pytest.mark.parametrize("names_the_data", [False, True])
def test_a_resume_keeps_the_saved_settings(cli, toy, names_the_data):
    for run in ("command", "python"):
        cli(*tiny(toy, run), "--seed=5")
    cli("--resume=true", "--output_dir=command", "--steps=10", f"--policy.device={DEVICE}")
    data = {"root": toy} if names_the_data else {}
    train(TrainConfig(resume=True, output_dir="python", steps=10, dataset=data, policy={"device": DEVICE}))
    assert_same_weights("command", "python")
    assert content("python/train_config.json") == content("command/train_config.json")


@pytest.mark.slow
def test_a_value_that_equals_the_default_still_overrides_the_saved_one(cli, toy):
    cli(*tiny(toy, "run"), "--keep_checkpoints=3")
    config = TrainConfig(resume=True, output_dir="run", steps=9, log_freq=TrainConfig().log_freq)
    config.keep_checkpoints = TrainConfig().keep_checkpoints
    config.env.kwargs["edited"] = "in place"
    found = content(train(config) / "train_config.json")
    assert (found["log_freq"], found["keep_checkpoints"], found["batch_size"]) == (100, 10, 4)
    assert found["env"]["kwargs"] == {"edited": "in place"}


@pytest.mark.slow
def test_a_fine_tune_takes_the_policys_architecture(cli, toy):
    cli(*tiny(toy, "base"))
    cli("--policy.path=base", f"--dataset.root={toy}", "--steps=3", "--output_dir=command", "--policy.device=cpu")
    run = train(TrainConfig(dataset={"root": toy}, policy={"path": "base", "device": "cpu"}, steps=3))
    assert_same_weights("command", run)
    assert (saved(run), content(run / "train_config.json")["policy"]["gpt_n_head"]) == ([3], SMALL_MODEL["gpt_n_head"])


@pytest.mark.slow
def test_evaluate_and_export(cli, toy):
    cli(*tiny(toy, "run"))
    cli("eval", "--policy.path=run", f"--dataset.root={toy}", "--policy.n_action_steps=1", "--output_dir=out")
    scores = evaluate(Path("run"), dataset={"root": toy}, policy={"n_action_steps": 1})
    assert scores | {"provenance": None} == content("out/eval.json") | {"provenance": None}
    assert scores["held_out_error"] != metrics("run", evaluations=True)[-1]["held_out_error"]
    assert Policy.from_pretrained(export_policy("run", format="lerobot", output_dir="exported"))
    with pytest.raises(ValueError, match="not empty"):
        export_policy("run", format="lerobot", output_dir="exported")


def test_check_returns_what_the_command_writes(cli, tmp_path):
    root = write_dataset(tmp_path / "data", version="v2.1", cameras={})
    edit_table(root / "data/chunk-000/episode_000001.parquet", lambda table: table["action"][2].__setitem__(0, None))
    cli("check", f"--dataset.root={root}", "--output_dir=out", status=2)
    findings = check_dataset(TrainConfig(dataset={"root": root}))
    assert findings == content("out/check.json")
    assert findings["suspects"] == [{"episode": 1, "reasons": findings["problems"]}]
    assert check_dataset(TrainConfig(dataset={"root": root, "exclude_episodes": [1]}))["problems"] == []


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the allocator is glibc's")
@pytest.mark.parametrize(("call", "is_mapped"), [("vqtrain.train(train_config(sys.argv[1:]))", True), ("run()", False)])
def test_only_the_command_changes_the_allocator(toy, call, is_mapped):
    """By default glibc maps a large block on its own, far above the heap's end."""
    program = (
        "import atexit, ctypes, sys, vqtrain; from vqtrain.cli.main import run, train_config; libc = ctypes.CDLL(None);"
        "libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p;"
        f"atexit.register(lambda: print('mapped:', libc.malloc(2**28) > libc.sbrk(0))); {call}"
    )
    assert f"mapped: {is_mapped}" in finish([sys.executable, "-c", program, *tiny(toy, "run", steps=2)])


@pytest.mark.slow
def test_compare_averages_the_runs_that_differ_in_their_seed_alone(cli, tmp_path):
    root = write_dataset(tmp_path / "data", [12] * 5, cameras={})
    runs = {"a": ["--seed=1"], "b": ["--seed=2", "--num_workers=1"], "other": ["--seed=3", "--policy.optimizer_lr=0.1"]}
    for run, flags in runs.items():
        cli(*tiny(root, run), "--save_freq=4", *flags)
    shutil.copytree("b", "unfinished")
    lines = Path("b/metrics.jsonl").read_text().splitlines(keepends=True)
    Path("unfinished/metrics.jsonl").write_text("".join(line for line in lines if json.loads(line)["step"] <= 4))

    [group] = compare([*runs, "unfinished"])["seeds"]
    drifts = [metrics(run, evaluations=True)[-1]["drift"] for run in "ab"]
    assert group["runs"] == ["a", "b"]
    assert group["drift"] == {"mean": statistics.mean(drifts), "deviation": statistics.stdev(drifts)}
    assert "over the seeds of a, b:" in cli("compare", *runs)


def test_a_config_shows_no_value_that_the_run_will_derive():
    shown = repr(TrainConfig(policy={"action_chunk_size": 8}))
    assert all(part in shown for part in (" steps=<derived>", "memory_steps=<derived>", "action_chunk_size=8"))
