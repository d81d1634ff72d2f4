"""The commands of a guide, each with the output that the guide shows for it."""

import re
import shlex
from typing import NamedTuple

from support.runs import PROJECT

GUIDES = PROJECT / "docs/guides"
_NUMBER = r"-?\d+(?:[.,:-]\d+)*(?:e-\d+)?"


class Step(NamedTuple):
    commands: list[list[str]]
    shown: list[str]

    def assert_printed(self, printed):
        """Numbers and spaces may differ, and `...` stands for any text."""
        lines = [_masked(line) for line in printed.splitlines()]
        for shown in self.shown:
            pattern = ".*".join(re.escape(part.strip()) for part in _masked(shown).split("..."))
            assert any(re.search(pattern, line) for line in lines), f"{shown!r} is not in:\n{printed}"


def _masked(line):
    return re.sub(_NUMBER, "#", " ".join(line.replace("\\", "/").split()))


def steps_of(guide):
    blocks = re.findall(r"```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?", (GUIDES / guide).read_text(), re.DOTALL)
    return [
        Step([shlex.split(line) for line in commands.replace("\\\n", " ").splitlines()], shown.splitlines())
        for commands, shown in blocks
    ]


def step_with(guide, *words):
    """The first step with a command that has all these words."""
    return next(step for step in steps_of(guide) if any(set(words) <= set(command) for command in step.commands))
