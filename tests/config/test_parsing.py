import contextlib
import json
from pathlib import Path

import draccus
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from vqtrain import TrainConfig
from vqtrain.cli.main import train_config
from vqtrain.config.parsing import recipes, to_plain
from vqtrain.config.policy import UPLOADS
from vqtrain.config.schema import flags_of, settings_of
from vqtrain.errors import UsageError
from vqtrain.learning.defaults import with_schedule


def parsed(*flags):
    return settings_of(train_config(["--dataset.root=data", *flags]))


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        (["--mixed_precision=no"], "mixed_precision", "no"),
        (["--job_name=007"], "job_name", "007"),
        (["--job_name=1.10"], "job_name", "1.10"),
        (["--job_name=include /etc/hostname"], "job_name", "include /etc/hostname"),
        (["--steps=1e5"], "steps", 100_000),
        (["--steps", "5", "--steps=7"], "steps", 7),
        (["--policy.crop_shape=None"], "policy.crop_shape", None),
        (["--policy.crop_shape=84,80"], "policy.crop_shape", (84, 80)),
        (["--policy.device=null"], "policy.device", None),
        (["--compile", "--seed=1"], "compile", True),
        (["--dataset.episodes=3"], "dataset.episodes", [3]),
        (["--dataset.camera_keys=a,b"], "dataset.camera_keys", ["a", "b"]),
        (["--dataset.camera_keys=[]"], "dataset.camera_keys", []),
        (["--dataset.root=~/x"], "dataset.root", Path.home() / "x"),
        (["--dataset.root=[1] a,b"], "dataset.root", Path("[1] a,b")),
        (["--dataset.root=[a, b]"], "dataset.root", [Path("a"), Path("b")]),
        (["--dataset.repo_id=[a/b, c/d]"], "dataset.repo_id", ["a/b", "c/d"]),
        (["--policy.relative_actions=[0,null]"], "policy.relative_actions", [0, None]),
        (["--policy.relative_actions=none"], "policy.relative_actions", "none"),
        (['--policy.normalization_mapping={"ACTION": "MEAN_STD"}'], "policy.normalization_mapping.ACTION", "MEAN_STD"),
        (["--env.kwargs={a: 1, b: x, c: true}"], "env.kwargs", {"a": 1, "b": "x", "c": True}),
        (["--config_path=pusht_lerobot", "--policy.dropout=0"], "policy.gpt_n_layer", 8),
    ],
)
def test_a_value_is_read_by_its_flags_type(flags, name, value):
    assert parsed(*flags)[name] == value


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--polcy.device=cpu", "Did you mean --policy.device?"),
        ("--batch-size=3", "Did you mean --batch_size?"),
        ("--device=cpu", "Did you mean --policy.device?"),
        ("--steps=null", "--steps takes a whole number, not 'null'"),
        ("--steps=1.5", "whole number"),
        ("--steps=1e99", "not extremely large"),
        ("--steps", "needs a value"),
        ("--output_dir=", "takes a path"),
        ("--batch_size=0", "at least 1"),
        ("--policy.dropout=nan", "takes a number"),
        ("--policy.gpt_n_head=5", "multiple of"),
        ("--policy=vqbet", "group of flags"),
        ("--mixed_precision=fp16", "no or bf16"),
        ("--steps=1", "never train the transformer"),
        ("--config_path=pusht_lerobo", "Did you mean pusht_lerobot?"),
        ("stray", "Unexpected argument"),
        ("--seed=1", "There is no folder"),
    ],
)
def test_a_mistake_gets_one_message_and_status_2(cli, flag, message):
    printed = cli("--dataset.root=data", flag, status=2)
    assert message in printed
    assert printed.count("\n") == 1
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.yaml", "job_name: 007\r\nmixed_precision: no\r\npolicy:\r\n  optimizer_lr: 1e-5\r\n"),
        ("c.json", '{"job_name": "007",\r\n"mixed_precision": "no", "policy": {"optimizer_lr": 1e-5}}'),
    ],
)
def test_files_from_windows_are_read_alike(name, text, encoding):
    Path(name).write_bytes(text.encode(encoding))
    assert parsed(f"--config_path={name}") == parsed(
        "--job_name=007", "--mixed_precision=no", "--policy.optimizer_lr=1e-5"
    )


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.yaml", "", "holds no settings"),
        ("c.yaml", "steps: [", "Cannot read"),
        ("c.yaml", "steps: 1\nsteps: 2", "given twice"),
        ("c.json", '{"steps": 1, "steps": 2}', "given twice"),
        ("c.toml", "steps = 1\nsteps = 2", "Cannot read"),
        ("c.toml", "[policy]\ndropuot = 0", "In c.toml: Unknown flag --policy.dropuot."),
        ("c.json", "[" * 100_000, "Cannot read"),
        ("c.yaml", "job_name: !include other.yaml", "YAML tag"),
        ("c.yaml", "job_name: !!python/object/apply:os.getcwd []", "YAML tag"),
        ("c.yaml", "policy:\n  dropuot: 0", "In c.yaml: Unknown flag --policy.dropuot. Did you mean --policy.dropout?"),
        ("c.json", '{"env": {"type": "this:Env-v0"}}', "would import a Python module"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_named(cli, name, text, message):
    Path(name).write_text(text)
    assert message in cli(f"--config_path={name}", status=2)


@pytest.mark.slow
@given(
    st.sampled_from(sorted(set(flags_of(TrainConfig)) - {"policy.path", "derived"})),
    st.text("01e.-[]{},: nulé'!&*\\", max_size=8),
)
def test_any_text_is_either_read_or_refused_and_what_is_read_can_be_saved(tmp_path_factory, name, text):
    try:
        config = train_config(["--dataset.root=data", f"--{name}={text}"])
    except UsageError:
        return
    file = tmp_path_factory.getbasetemp() / "saved.json"
    file.write_text(json.dumps(to_plain(config)))
    trusted = [f"--env.type={config.env.type}", *[f"--{name}={text}"] * (name in ("discover_packages_path", *UPLOADS))]
    assert train_config([f"--config_path={file}", *trusted]) == config


@pytest.mark.parametrize("name", recipes())
def test_recipes_are_valid_and_draccus_reads_their_saved_form(name):
    config = train_config([f"--config_path={name}", "--dataset.root=data"])
    config.validate()
    assert draccus.decode(TrainConfig, json.loads(json.dumps(to_plain(config)))) == config


@pytest.mark.slow
def test_the_lerobot_recipe_has_the_published_settings(real_data):
    published = json.loads((real_data / "lerobot_configs/2025_pusht.json").read_text())
    config = train_config(["--config_path=pusht_lerobot"])
    config = with_schedule(config)
    ours = json.loads(json.dumps(to_plain(config.policy)))
    assert {name for name in published if ours.get(name, ...) != published[name]} == {
        *("type", "device", "use_amp", "input_features", "output_features", "mlp_hidden_dim")
    }


@given(st.integers(2, 10**7))
def test_derived_lengths_fit_any_run(steps):
    config = TrainConfig(steps=steps)
    config = with_schedule(config)
    assert 1 <= config.policy.n_vqvae_training_steps <= steps / 2
    assert config.policy.scheduler_warmup_steps < steps - config.policy.n_vqvae_training_steps


@pytest.mark.parametrize(
    ("steps", "before_the_end"), [(600, []), (1400, []), (6000, [3000]), (20_000, [4000, 8000, 12_000, 16_000])]
)
def test_only_a_long_run_is_saved_and_scored_midway(steps, before_the_end):
    save_freq = with_schedule(TrainConfig(steps=steps)).save_freq
    assert list(range(save_freq, steps, save_freq)) == before_the_end


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_toml_is_read_as_the_same_flags(encoding):
    text = 'job_name = "007"\r\nsteps = 1e3\r\n[policy]\r\ncrop_shape = [8, 9]\r\n[env.kwargs]\r\na = 1\r\n'
    Path("c.toml").write_bytes(text.encode(encoding))
    flags = ["--job_name=007", "--steps=1000", "--policy.crop_shape=8,9", "--env.kwargs={a: 1}"]
    assert parsed("--config_path=c.toml") == parsed(*flags) != parsed()


@pytest.mark.slow
@pytest.mark.parametrize("text", ["3", "0.25", "1e-3", "true", "null", "auto", "MIN_MAX", "[4, 5]", "[a, b]", "{a: b}"])
def test_draccus_agrees_on_what_both_accept(text):
    accepted = {}
    for name, flag in flags_of(TrainConfig).items():
        with contextlib.suppress(Exception):  # draccus refuses some values with a bare Exception.
            ours = settings_of(TrainConfig.load(**{name: text}))[name]
            draccus.decode(flag.type, yaml.safe_load(text))
            # draccus reads text as YAML first, and so respells some. Where a flag takes text, we keep it as typed.
            if text not in str(ours) or str(yaml.safe_load(text)) == text:
                accepted[name] = text
    assert accepted
    theirs = draccus.parse(TrainConfig, args=[f"--{name}={text}" for name in accepted])
    assert settings_of(TrainConfig.load(**accepted)) == settings_of(theirs)


@pytest.mark.parametrize("flag", ["--policy.banana=1", "--dataset.zzz=1", "--wandb.colour=1", "--frobnicate=1"])
def test_nothing_is_suggested_when_nothing_is_near(cli, flag):
    assert "Did you mean" not in cli("--dataset.root=data", flag, status=2)
