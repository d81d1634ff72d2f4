"""What a release wrote must always load, act the same and resume. Add a folder for a new format; never change one.

Each has a dataset, runs of it that stopped in phase 2, and what that release went on to compute.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from vqtrain import Policy, TrainConfig, checkpoints
from vqtrain.config.parsing import SettingsReader, released_defaults
from vqtrain.config.schema import flags_of

from support import edit_json, finish, frames_of, load, metrics

RELEASES = Path(__file__).with_name("releases")
# Commit 22c5172 saved format_1/defaults. That format's others are older, and lack `n_skipped_actions`.
RUNS = ["format_1/camera", "format_1/averaged", "format_1/defaults", "format_2/defaults"]


@pytest.fixture(params=RUNS)
def expected(request):
    run = RELEASES / request.param
    shutil.copytree(run, "run")
    shutil.copytree(run.with_name("data"), "data")
    return json.loads(run.with_suffix(".json").read_text())


def actions_of(run):
    dataset, policy = load(Path("data")), Policy.from_pretrained(run, "cpu")
    policy.reset(seed=0)
    keys = ["observation.state", dataset.cameras[0].key]
    rows = zip(dataset.state[:10], frames_of(dataset)[0], strict=False)
    return [policy.select_action(dict(zip(keys, row, strict=True))).tolist() for row in rows]


def test_it_acts_the_same(expected):
    np.testing.assert_allclose(actions_of("run"), expected["actions"], atol=1e-4)


def test_it_resumes_to_the_same_end(expected, cli):
    printed = cli("--resume=true", "--output_dir=run", "--dataset.root=data", "--policy.device=cpu")
    assert f"after step {expected['step']}," in printed
    np.testing.assert_allclose([line["loss"] for line in metrics("run")], expected["losses"], rtol=1e-3)
    np.testing.assert_allclose(actions_of("run"), expected["final_actions"], atol=1e-3)


def test_its_config_repeats_the_run(expected, cli):
    cli("--config_path=run/train_config.json", "--dataset.root=data", "--output_dir=again")
    assert len(metrics("again")) == len(expected["losses"])


def test_every_setting_has_a_meaning_for_files_that_lack_it():
    assert SettingsReader(TrainConfig).read(released_defaults().items()).keys() == flags_of(TrainConfig).keys()


def test_a_missing_field_means_what_the_release_did_whatever_todays_default():
    """The run was trained with its release's defaults, so without those fields it must still be the same run."""
    shutil.copytree(RELEASES / "format_1/defaults", "run")
    shutil.copytree(RELEASES / "format_1/data", "data")
    expected = json.loads((RELEASES / "format_1/defaults.json").read_text())

    def drop_defaults(content):
        defaults = released_defaults()["policy"]
        content["policy"] = {name: value for name, value in content["policy"].items() if value != defaults[name]}

    for file in Path("run").rglob("*config.json"):
        edit_json(file, drop_defaults)
        assert "state_movement" not in file.read_text()
    Path("run/checkpoints/000010", checkpoints.CHECKSUMS).unlink()
    checkpoints.write_checksums(Path("run/checkpoints/000010"))
    shutil.copy("run/train_config.json", "renamed.json")

    later_vqtrain = (
        "import vqtrain.config.schema as schema; field = schema._field;"
        "changed = lambda default: not default if isinstance(default, bool) "
        "else default / 2 if isinstance(default, float) else default;"
        "schema._field = lambda default, **rest: field(changed(default), **rest);"
        "import vqtrain.cli.main as main; main.run()"
    )
    for flags in (["--config_path=renamed.json", "--output_dir=again"], ["--resume=true", "--output_dir=run"]):
        finish([sys.executable, "-c", later_vqtrain, *flags, "--policy.device=cpu"])
    for run in ("run", "again"):
        np.testing.assert_allclose([line["loss"] for line in metrics(run)], expected["losses"], rtol=1e-3)


def test_a_best_checkpoint_of_format_1_stays_in_the_race(cli):
    shutil.copytree(RELEASES / "format_1/defaults", "run")
    shutil.copytree(RELEASES / "format_1/data", "data")
    cli("--resume=true", "--output_dir=run", "--dataset.root=data", "--policy.device=cpu")
    best = min(metrics("run", evaluations=True), key=lambda line: line["held_out_relative_error"])
    wanted = {name: best[name] for name in ("step", "held_out_relative_error")}
    assert json.loads(Path("run/checkpoints/best.json").read_text()) == wanted
