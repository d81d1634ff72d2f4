"""Rewrite the manual's tables of flags from the code. A test checks that they are current."""

import itertools
from dataclasses import replace
from pathlib import Path

from vqtrain.cli.help import grouped_flags, show_default
from vqtrain.config.lerobot_flags import RULES, Rule
from vqtrain.config.schema import Flag

DOCS = Path(__file__).parent.parent / "docs/reference"
MARK = "<!-- scripts/write_flag_tables.py writes the rest of this page. -->\n"


def flag_table(flags: list[Flag]) -> str:
    rows = [
        f"| `--{f.name}` | {'' if f.default is None or f.is_derived else f'`{show_default(f.default)}`'} | {f.help} |"
        for f in flags
    ]
    return "\n".join(["| Flag | Default | Meaning |", "|---|---|---|", *rows]).replace("<", "\\<")


def all_flags() -> str:
    train = grouped_flags("train")
    tables = {f"Training: the {group}": train.pop(group) for group in ("dataset", "policy")}
    tables["Training: the run"] = [*train.pop("general"), *itertools.chain(*train.values())]
    tables["Other commands"] = grouped_flags("eval")["policy"] + [
        replace(flag, help=f"For `{command}`. {flag.help}")
        for command in ("eval", "export", "serve", "ros", "view")
        for flag in grouped_flags(command)["general"]
    ]
    sections = [f"## {title}\n\n{flag_table(flags)}" for title, flags in tables.items()]
    return "\n\n".join(
        [
            *sections,
            "`eval` also takes the `dataset`, `env` and `eval` flags of training. `view` takes the `dataset` flags.",
        ]
    )


def fate(rule: Rule) -> str:
    if rule.becomes:
        return "takes effect"
    allowed = [value for value in rule.harmless or () if value not in ("none", "null", "")]
    return f"refused unless `{allowed[0]}`" if allowed else "refused"


def lerobot_flags() -> str:
    rules = [rule for rule in RULES if rule.becomes or rule.harmless is not None]
    names = [", ".join(f"`--{pattern.replace('?*', '*')}`" for pattern in rule.patterns) for rule in rules]
    rows = [f"| {flags} | {fate(rule)} | {rule.advice} |" for flags, rule in zip(names, rules, strict=True)]
    return "\n".join(["| LeRobot's flag | In vqtrain | Details |", "|---|---|---|", *rows])


def pages() -> dict[Path, str]:
    tables = {DOCS / "flags.md": all_flags(), DOCS / "lerobot.md": lerobot_flags()}
    return {path: f"{path.read_text().partition(MARK)[0]}{MARK}\n{table}\n" for path, table in tables.items()}


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text)
