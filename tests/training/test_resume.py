import errno
import json
import shutil
from pathlib import Path

import pytest
import torch

from vqtrain import Policy, checkpoints
from vqtrain.cli.main import main
from vqtrain.training.update import Updater

from support import DEVICE, assert_same_weights, edit_json, metrics, saved, tiny, weights, write_dataset

RESUME = ["--resume=true", "--output_dir=run", f"--policy.device={DEVICE}"]


def flags(root, run):
    return [*tiny(root, run, steps=9), "--policy.n_vqvae_training_steps=4", "--save_freq=2"]


@pytest.fixture(scope="module")
def straight(toy, tmp_path_factory):
    """An unbroken run, saved at steps 2, 4, 6, 8 and 9."""
    run = tmp_path_factory.mktemp("straight") / "run"
    assert main(flags(toy, run)) == 0
    return run


@pytest.fixture
def cut(straight):
    """Makes `run`: a moved copy of the unbroken run, as if it had died before the save after `step`."""

    def at(step):
        shutil.copytree(straight, "run", ignore=shutil.ignore_patterns("last", "best", ".finished"))
        for later in (s for s in saved("run") if s > step):
            shutil.rmtree(f"run/checkpoints/{later:06d}")

    return at


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.slow
@pytest.mark.parametrize("step", [0, 2, 4, 6, 9])
def test_a_resume_ends_with_the_unbroken_runs_weights_and_metrics(cli, straight, cut, step):
    cut(step)
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 10, "pha')
    Path("run/checkpoints/.000008.partial").mkdir()
    cli(*RESUME)
    assert_same_weights("run", straight)
    assert metrics("run") == metrics(straight)
    assert metrics("run", evaluations=True) == metrics(straight, evaluations=True)
    assert list(Path("run").rglob("*.partial")) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "extra", [["--config_path=pusht_lerobot", "--policy.crop_shape=[28,40]"], ["--mixed_precision=bf16"]]
)
def test_other_models_and_precisions_resume_exactly(cli, toy, extra):
    extra = [*extra, "--policy.vision_backbone=small", "--gradient_accumulation_steps=2"]
    cli(*flags(toy, "first"), *extra)
    cli(*RESUME, "--config_path=first/checkpoints/000006/pretrained_model/train_config.json")
    assert_same_weights("run", "first")


@pytest.mark.slow
@pytest.mark.parametrize("file", ["train_config.json", "checkpoints/000002/pretrained_model/train_config.json"])
def test_lerobots_resume_flags_continue_from_the_newest_checkpoint(cli, straight, cut, file):
    cut(6)
    before = contents("run/checkpoints/000006")
    assert "after step 6" in cli("--resume=true", f"--config_path=run/{file}", f"--policy.device={DEVICE}")
    assert_same_weights("run", straight)
    assert contents("run/checkpoints/000006") == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "file",
    [
        "pretrained_model/model.safetensors",
        "pretrained_model/config.json",
        checkpoints.OPTIMIZERS,
        checkpoints.POSITION,
        checkpoints.CHECKSUMS,
    ],
)
def test_a_flipped_bit_is_named_and_skipped(cli, straight, cut, file):
    cut(8)
    content = bytearray((path := Path("run/checkpoints/000008", file)).read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    printed = cli(*RESUME)
    assert "damaged checkpoint run/checkpoints/000008" in printed
    assert "after step 6" in printed
    assert_same_weights("run", straight)
    assert Path("run/checkpoints/000008.damaged", file).read_bytes() == content


@pytest.mark.slow
def test_a_finished_run_whose_last_checkpoint_is_damaged_is_finished_again(cli, straight):
    shutil.copytree(straight, "run", symlinks=True)
    Path("run/checkpoints/000009/pretrained_model/model.safetensors").write_bytes(b"cut")
    assert "after step 8" in cli(*RESUME)
    assert_same_weights("run", straight)


@pytest.mark.slow
def test_loading_skips_damaged_weights_or_refuses_them(cut, capsys):
    cut(9)
    with Path("run/checkpoints/000009/pretrained_model/model.safetensors").open("r+b") as file:
        file.seek(-5, 2)
        file.write(b"\x7f\x01")
    Policy.from_pretrained("run", DEVICE)
    assert "000009" in capsys.readouterr().err
    with pytest.raises(ValueError, match="does not match its checksum"):
        Policy.from_pretrained("run/checkpoints/000009")
    with pytest.raises(ValueError, match="unfinished tokenizer"):
        Policy.from_pretrained("run/checkpoints/000002")


@pytest.mark.slow
def test_the_requeue_habit(cli, toy, straight):
    assert "starts from step 0" in cli(*flags(toy, "run"), "--resume=true")
    assert_same_weights("run", straight)
    before = contents("run")
    assert "complete" in cli(*flags(toy, "run"), "--resume=true")
    assert "already holds a run" in cli(*flags(toy, "run"), status=2)
    assert contents("run") == before
    assert "no run to resume in rnu" in cli("--resume=true", "--output_dir=rnu", status=2)
    assert not Path("rnu").exists()
    Path("empty").mkdir()
    cli(*flags(toy, "empty"))


@pytest.mark.slow
def test_harmless_changes_are_said(cli, toy, cut):
    cut(9)
    shutil.copytree(toy, "moved")
    printed = cli(
        *RESUME,
        "--steps=12",
        "--log_freq=3",
        "--dataset.root=moved",
        "--policy.n_vqvae_training_steps=7",
        "--batch_size=6",
    )
    for said in (
        "--steps from 9 to 12",
        "--log_freq",
        "--dataset.root",
        "it jumps up here",
        "saved length of 4",
        "was 4 and is now 6",
    ):
        assert said in printed
    assert metrics("run")[-1]["samples"] == 9 * 4 + 3 * 6
    assert torch.equal(*(weights("run", step)["model:state.scaler.origin"] for step in (9, 12)))


@pytest.mark.slow
def test_a_resume_with_another_batch_size_continues_in_the_same_order_of_samples(cli, toy, monkeypatch):
    seen, update = [], Updater.update

    def watched(updater, step, batches):
        seen.extend(batches[0].observation.state[:, -1].tolist())
        update(updater, step, batches)

    monkeypatch.setattr(Updater, "update", watched)
    no_cameras = ["--dataset.camera_keys=[]", "--policy.n_vqvae_training_steps=2"]
    cli(*tiny(toy, "unbroken", steps=9), *no_cameras)
    unbroken = seen.copy()
    seen.clear()
    cli(*tiny(toy, "run", steps=3), *no_cameras)
    cli(*RESUME, "--steps=7", "--batch_size=6")
    assert len(seen) == 3 * 4 + 4 * 6
    assert seen == unbroken


@pytest.mark.slow
def test_another_architecture_or_other_data_is_refused_with_both_values(cli, cut, tmp_path):
    cut(6)
    before = contents("run")
    assert "--policy.gpt_n_layer was 2 and is now 3" in cli(*RESUME, "--policy.gpt_n_layer=3", status=2)
    assert "episodes was 5 and is now 4" in cli(*RESUME, "--dataset.exclude_episodes=[1]", status=2)
    assert "held_out_episodes was 1 and is now 0" in cli(*RESUME, "--dataset.eval_split=0", status=2)
    other_pixels = write_dataset(tmp_path / "other", lengths=[12, 9, 14, 11, 10], crf="40")
    assert "fingerprint was" in cli(*RESUME, f"--dataset.root={other_pixels}", status=2)
    assert contents("run") == before


@pytest.mark.slow
def test_a_newer_format_is_refused_by_name(cli, cut):
    cut(6)
    checkpoint = Path("run/checkpoints/000006")
    edit_json(checkpoint / "pretrained_model/config.json", lambda config: config.update(format_version=7))
    assert "checksum" in checkpoints.damage(checkpoint)
    (checkpoint / checkpoints.CHECKSUMS).unlink()
    checkpoints.write_checksums(checkpoint)
    assert "format version 7" in cli(*RESUME, status=2)
    assert "format version 7" in cli("eval", "--policy.path=run", "--env.type=demo", status=2)


@pytest.mark.slow
def test_a_checkpoint_cannot_make_us_read_outside_it(cut):
    cut(6)
    checkpoint = Path("run/checkpoints/000006")
    edit_json(checkpoint / checkpoints.CHECKSUMS, lambda sums: sums.update({"../../metrics.jsonl": ""}))
    assert "points outside" in checkpoints.damage(checkpoint)


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--policy.optimizer_lr=1e15", "--policy.optimizer_vqvae_lr=1e15"])
def test_divergence_stops_the_run_and_is_never_saved(cli, toy, flag):
    printed = cli(*flags(toy, "run"), flag, "--log_freq=0", "--save_freq=1", status=1)
    assert f"non-finite at step {saved('run')[-1] + 1}," in printed
    assert f"last good checkpoint is run/checkpoints/{saved('run')[-1]:06d}" in printed
    assert flag.partition("=")[0] in printed
    assert all(tensor.isfinite().all() for step in saved("run") for tensor in weights("run", step).values())


@pytest.mark.slow
def test_the_first_bad_step_is_remembered_until_the_next_look(cli, toy):
    every = cli(*flags(toy, "a"), "--policy.optimizer_lr=1e15", status=1)
    late = cli(*flags(toy, "b"), "--policy.optimizer_lr=1e15", "--log_freq=0", "--save_freq=0", status=1)
    assert "non-finite at step 6," in every
    assert "non-finite at step 6," in late


@pytest.mark.parametrize(
    ("flag", "said", "unsaid"),
    [
        (f"--batch_size={10**14}", "If you set --batch_size, lower it", "smaller model"),
        (f"--policy.gpt_hidden_dim={10**13}", f"--policy.gpt_hidden_dim={10**13}", "--batch_size"),
    ],
)
def test_out_of_memory_names_the_flag_that_caused_it(cli, toy, flag, said, unsaid):
    printed = cli(*tiny(toy, "run", device="cpu"), flag, status=1)
    assert "Out of memory" in printed
    assert said in printed
    assert unsaid not in printed


@pytest.mark.slow
def test_pruning_keeps_the_newest_the_best_and_what_others_wrote(cli, toy, cut):
    cut(8)
    Path("run/checkpoints/000002/notes.txt").write_text("mine")
    lines = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    lines = [line | {"drift": 0.0} if line["step"] == 6 and "loss" not in line else line for line in lines]
    Path("run/metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    cli(*RESUME, "--keep_checkpoints=1")
    assert saved("run") == [2, 6, 9]
    assert Path("run/checkpoints/best").resolve().name == "000006"


@pytest.mark.slow
def test_nothing_needs_symbolic_links(cli, toy, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EPERM, "no links here")

    monkeypatch.setattr("os.symlink", refuse)
    cli(*flags(toy, "run"))
    assert not Path("run/checkpoints/last").exists()
    assert "000009" in cli("eval", "--policy.path=run/checkpoints/last/pretrained_model", f"--dataset.root={toy}")
    best = min(metrics("run", evaluations=True), key=lambda line: line["drift"])["step"]
    assert f"{best:06d}" in cli("eval", "--policy.path=run/checkpoints/best", f"--dataset.root={toy}")
    cli("--resume=true", "--config_path=run/checkpoints/last/pretrained_model/train_config.json", "--steps=10")
    assert saved("run")[-1] == 10


@pytest.mark.slow
def test_it_saves_by_the_clock_too(cli, toy):
    cli(*flags(toy, "run"), "--save_freq=0", "--save_minutes=1e-9")
    assert saved("run") == list(range(1, 10))


@pytest.mark.slow
def test_saves_by_the_clock_do_not_push_out_those_that_were_asked_for(cli, toy):
    cli(*flags(toy, "run"), "--save_freq=4", "--save_minutes=1e-9", "--keep_checkpoints=3", "--eval_steps=0")
    assert saved("run") == [4, 7, 8, 9]


def test_an_unwritable_folder_is_refused_before_step_1(cli, toy):
    Path("file").touch()
    assert "Cannot write to file/run" in cli(*flags(toy, "file/run"), status=2)


@pytest.mark.slow
def test_what_would_throw_work_away_is_refused(cli, straight, cut):
    cut(6)
    config = Path("run/checkpoints/000006/pretrained_model/train_config.json")
    edit_json(config, lambda content: content.update(steps=20))
    before = contents("run")
    assert "edited or damaged" in cli("--resume=true", f"--config_path={config}", status=2)
    assert "did not branch from" in cli(*RESUME, f"--checkpoint_path={straight}/checkpoints/000002", status=2)
    assert contents("run") == before
    for state in Path("run").rglob("training_state"):
        shutil.rmtree(state)
    assert "No checkpoint in run is intact" in cli(*RESUME, status=2)
    assert saved("run") == [2, 4, 6]


@pytest.mark.slow
def test_a_branch_can_be_requeued(cli, straight):
    branch = [*RESUME, f"--config_path={straight}/checkpoints/000002/pretrained_model/train_config.json"]
    cli(*branch, "--steps=6")
    assert "after step 6" in cli(*branch, "--steps=7")


@pytest.mark.slow
def test_a_config_outside_a_run_does_not_make_its_folder_one(cli, straight):
    shutil.copytree(straight / "checkpoints/000009/pretrained_model", "robot")
    assert "pass --output_dir" in cli("--resume=true", "--config_path=robot/train_config.json", status=2)


@pytest.mark.slow
def test_the_launchers_precision_stays_with_the_run(cli, toy, monkeypatch):
    with monkeypatch.context() as launcher:
        launcher.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
        cli(*flags(toy, "run"))
    assert "bf16" in cli(*RESUME, "--steps=10")


@pytest.mark.slow
def test_a_finished_run_without_checkpoints_is_not_trained_again(cli, toy):
    command = [*flags(toy, "run"), "--resume=true", "--save_checkpoint=false"]
    cli(*command)
    assert "complete at step 9" in cli(*command)


@pytest.mark.parametrize(
    "flag", ["--policy.path=~nobody-at-all/x", "--policy.path=" + "x" * 300, "--output_dir=" + "x" * 300]
)
def test_an_impossible_path_is_a_mistake(cli, toy, flag):
    assert "Error" in cli(*flags(toy, "run"), "--resume=true", flag, status=2)


@pytest.mark.slow
def test_a_checkpoint_copied_out_of_its_run_resumes(cli, straight):
    shutil.copytree(straight / "checkpoints/000006", "run/downloaded")
    assert "after step 6" in cli(*RESUME, "--config_path=run/downloaded/pretrained_model/train_config.json")
    assert_same_weights("run", straight)


@pytest.mark.slow
def test_a_linked_policy_folder_loads(cli, toy, straight):
    Path("pretrained_model").symlink_to(straight / "checkpoints/000006/pretrained_model")
    assert "000006" in cli("eval", "--policy.path=pretrained_model", f"--dataset.root={toy}")


@pytest.mark.slow
def test_starting_over_at_another_length_derives_the_schedule_again(cli, cut):
    cut(0)
    cli(*RESUME, "--steps=4")
    assert saved("run") == [1, 4]


@pytest.mark.slow
def test_only_a_finished_run_is_called_complete(cli, cut):
    cut(8)
    assert "unfinished, but it is already at step 8" in cli(*RESUME, "--steps=7", status=2)
    cli(*RESUME)
    assert "complete at step 9" in cli(*RESUME, "--steps=7")
