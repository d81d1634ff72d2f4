"""The scripts that measure: they must never show an old result as a new one."""

import importlib
import shutil
import sys
from pathlib import Path

import pytest

from support import PROJECT, finish, tiny

pytestmark = pytest.mark.slow

FLAGS = ["--rows=aloha-hesitant", "--seeds=1", "--demonstrations=2", "--episodes=1", "--flag=--steps=4"]


class Started(Exception):
    pass


def test_the_suite_repeats_exactly_the_work_that_a_change_affects(monkeypatch, capsys):
    monkeypatch.syspath_prepend(PROJECT / "scripts/suite")
    run, stored = importlib.import_module("run"), importlib.import_module("stored")
    package = shutil.copytree(stored.PACKAGE, Path("vqtrain_copy").absolute())
    monkeypatch.setattr(stored, "PACKAGE", package)

    def first_command(*flags):
        monkeypatch.setattr(sys, "argv", ["run.py", *FLAGS, *flags])
        try:
            return run.main()
        except Started as started:
            return " ".join(started.args[0])

    def refuse(command, log):
        raise Started(command)

    first_command()
    table = capsys.readouterr().out
    assert "| aloha-hesitant | 0% (0) |" in table
    assert "| aloha-hesitant MLP baseline |" in table

    monkeypatch.setattr(run, "call", refuse)
    assert first_command() is None
    assert capsys.readouterr().out == table
    assert "vqtrain eval" in first_command("--episodes=2")
    assert "vqtrain eval" in first_command("--first-seed=7")
    assert "--resume=true" in first_command("--flag=--policy.dropout=0.1")
    assert "record.py" in first_command("--demonstrations=3")
    for file, repeated in (("policy/model.py", "--resume=true"), ("evaluation/arms/aloha.py", "record.py")):
        with (package / file).open("a") as code:
            code.write("CHANGED = True\n")
        assert repeated in first_command()


def test_the_weight_comparison_tells_a_changed_result_from_a_same_one(toy):
    for folder in ("src", "configs", "scripts"):
        shutil.copytree(PROJECT / folder, folder, ignore=shutil.ignore_patterns("__pycache__"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=before"]):
        finish([*git, *command])
    compare = [sys.executable, "scripts/same_weights.py", "HEAD", *tiny(toy, "unused", 3), "--dataset.camera_keys=[]"]
    assert "tensors equal" in finish(compare)
    losses = Path("src/vqtrain/learning/settings.py")
    losses.write_text(losses.read_text().replace("COMMITMENT_WEIGHT = 5.0", "COMMITMENT_WEIGHT = 0.0"))
    assert "tensors differ" in finish(compare, status=1)
