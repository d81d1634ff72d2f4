import ast
import re
import runpy
import shlex

import pytest

from vqtrain.cli.help import CONFIGS
from vqtrain.config.parsing import SettingsReader, recipes, split_flags

from support import PROJECT

PAGES = [PROJECT / "README.md", PROJECT / "CHANGELOG.md", *sorted((PROJECT / "docs").rglob("*.md"))]
WITHOUT_A_CONFIG = ("compare", "trials", "cache", "--version")


def test_the_flag_tables_are_current():
    pages = runpy.run_path(str(PROJECT / "scripts/write_flag_tables.py"))["pages"]()
    assert [page.name for page, text in pages.items() if page.read_text() != text] == []


def commands():
    for page in [*PAGES, *(PROJECT / "scripts").glob("*.sh")]:
        blocks = re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL) if page in PAGES else [page.read_text()]
        for line in "\n".join(blocks).replace("\\\n", " ").splitlines():
            words = [word for word in shlex.split(line, comments=True) if word not in ("$@", "&")]
            if "vqtrain" in words and words[0] != "cd" and words[1] not in WITHOUT_A_CONFIG:
                yield pytest.param(words[words.index("vqtrain") + 1 :], id=page.name)


@pytest.mark.parametrize("arguments", list(commands()))
def test_every_command_parses(arguments):
    command = arguments.pop(0) if arguments and arguments[0] in CONFIGS else "train"
    if command == "view":
        arguments = [f"--path={arguments[0]}", *arguments[1:]]
    flags = dict(split_flags([argument for argument in arguments if argument != "--help"]))
    config = flags.pop("config_path", "demo")
    assert config in recipes() or config.endswith(".json")
    SettingsReader(CONFIGS[command]).read(flags.items())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_its_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_make_target_and_script_in_the_docs_exists():
    text = "".join(page.read_text() for page in PAGES if page.name != "CHANGELOG.md")  # It names removed ones.
    code = "\n".join(re.findall(r"```.*?```|`.*?`", text, re.DOTALL))
    targets = set(re.findall(r"\bmake ([a-z-]+)", code))
    assert {"train", "bench"} < targets <= set(re.findall(r"^([a-z-]+):", (PROJECT / "Makefile").read_text(), re.M))
    assert [name for name in re.findall(r"scripts/[\w/]+\.\w+", text) if not (PROJECT / name).exists()] == []


def test_every_message_in_troubleshooting_is_in_the_source():
    nodes = [node for file in (PROJECT / "src").rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))]
    texts = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    messages = re.findall(r"^\| `(.*?)` \|", (PROJECT / "docs/reference/troubleshooting.md").read_text(), re.M)
    assert len(messages) > 30
    assert [part for message in messages for part in message.split("...") if part.strip() not in texts] == []


def test_every_page_and_image_is_linked_from_another_page():
    linked = {
        (page.parent / name).resolve() for page in PAGES for name in re.findall(r"\]\(([^)#]+)", page.read_text())
    }
    assert [file for file in (PROJECT / "docs").rglob("*.*") if file.resolve() not in linked] == []
