import os
import pty
import re
import subprocess
import sys

import pytest

from vqtrain import TrainConfig
from vqtrain.cli.main import _COMMANDS
from vqtrain.config.schema import flags_of

from support import VQTRAIN, finish, tiny


@pytest.mark.slow
def test_help_imports_no_torch():
    printed = finish([sys.executable, "-X", "importtime", "-m", "vqtrain", "--help"])
    assert "--dataset.root" in printed
    assert " torch" not in printed.replace("Use torch.compile", "")


def test_help_fits_a_default_terminal_and_names_every_command_and_ten_real_flags(cli):
    printed = cli("--help")
    assert len(printed.splitlines()) < 24
    assert max(map(len, printed.splitlines())) <= 80
    commands = re.findall(r"^  (\w+(?:, \w+)*) ", printed, re.MULTILINE)
    assert sorted(", ".join(commands).split(", ")) == sorted(_COMMANDS)
    flags = re.findall(r"^  --([\w.]+)", printed, re.MULTILINE)
    assert len(flags) == 10
    assert set(flags) - set(flags_of(TrainConfig)) == {"config_path"}


@pytest.mark.parametrize("command", _COMMANDS)
def test_each_command_has_help(cli, command):
    assert f"vqtrain {command} " in cli(command, "--help")


def test_full_help_lists_every_flag(cli):
    printed = cli("--help=all")
    assert [name for name in flags_of(TrainConfig) if f"--{name} " not in printed] == []


def test_a_mistyped_command_gets_the_nearest(cli):
    assert "Did you mean check?" in cli("chek", status=2)


@pytest.mark.slow
def test_a_terminal_gets_a_bar_for_each_phase_and_users_text_stays_text(toy):
    ours, theirs = pty.openpty()
    command = [*VQTRAIN, *tiny(toy, "[red]run\x1b[5m")]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError):  # How a terminal says that the other side has closed.
            while chunk := os.read(ours, 4096):
                shown += chunk
            raise OSError
    assert process.returncode == 0
    bars = [line for line in shown.decode().splitlines() if "━" in line and "ETA" in line]
    assert any("vqvae" in line for line in bars)
    assert any("transformer" in line for line in bars)
    assert r"[red]run\x1b[5m" in shown.decode()
