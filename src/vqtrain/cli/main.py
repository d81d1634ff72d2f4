"""The `vqtrain` command. Subcommands import lazily, so that `--help` and usage errors appear at once."""

import ctypes
import gc
import importlib.metadata
import os
import signal
import sys
from pathlib import Path

import vqtrain
from vqtrain import console
from vqtrain.cli.help import OVERVIEW, help_text
from vqtrain.config import layers
from vqtrain.config.commands import DEMO, EvalConfig, ExportConfig, RosConfig, ServeConfig, TrainConfig, ViewConfig
from vqtrain.config.parsing import BARE, SettingsReader, split_flags
from vqtrain.errors import UsageError, VQTrainError, did_you_mean, import_extra

_STARTING_POINTS = ("dataset.root", "dataset.repo_id", "resume", "policy.path")


def _split(arguments: list[str]) -> tuple[str | None, list[tuple[str, str]]]:
    """The value of --config_path, and the other flags."""
    pairs = split_flags(arguments)
    source = dict(pairs).get("config_path")
    if source is BARE:
        raise UsageError("--config_path needs a value: a file, or a recipe's name.")
    return source, [pair for pair in pairs if pair[0] != "config_path"]


def train_config(arguments: list[str]) -> TrainConfig:
    """The training config. Without a dataset, a resume or a policy, it is the demo's."""
    source, flags = _split(arguments)
    given = SettingsReader(TrainConfig).read(flags)
    if source is None and all(given.get(name) in (None, False) for name in _STARTING_POINTS):
        source = DEMO
    return layers.load_for_training(TrainConfig, source, flags)


def _train(arguments: list[str]) -> None:
    config = train_config(arguments)
    if not (config.resume or config.policy.path):
        config.validate()  # No saved config will be merged in, so report mistakes before torch loads.
    if config.dataset.is_demo:
        console.say(
            "This is the demo. The policy learns from scripted demonstrations to pass an obstacle on either side."
        )
    vqtrain.train(config)
    if config.dataset.is_demo:
        console.say("That was the demo. To train on your own data: vqtrain --dataset.root=PATH/TO/DATASET")


def _check(arguments: list[str]) -> None:
    config = train_config(arguments)
    if config.dataset.is_demo and not any("demo" in argument for argument in arguments):
        raise UsageError("Name the dataset to check: --dataset.root=DIR or --dataset.repo_id=USER/NAME.")
    findings = vqtrain.check_dataset(config)
    if problems := [f"Problem: {text}" for text in findings["problems"]]:
        raise UsageError(
            "\n".join(["Training cannot start until these problems are fixed.", *problems, *findings["remedies"]])
        )
    if "diagnoses" not in findings:
        console.say("No problems: training can start.")


def _eval(arguments: list[str]) -> None:
    config = layers.load(EvalConfig, *_split(arguments))
    from vqtrain.evaluation.command import run_evaluation

    run_evaluation(config)


def _export(arguments: list[str]) -> None:
    config = layers.load(ExportConfig, *_split(arguments))
    from vqtrain.export.command import run_export

    run_export(config)


def _paths_and_options(command: str, arguments: list[str], *names: str) -> tuple[list[Path], dict[str, Path]]:
    """For a command that takes folders, and at most the flags `names`, each with a path."""
    paths = []
    options = {}
    words = iter(arguments)
    for word in words:
        name, has_value, value = word.removeprefix("--").partition("=")
        if not word.startswith("--"):
            paths.append(Path(word).expanduser())
        elif name not in names:
            raise UsageError(f"vqtrain {command} has no flag {word}. See vqtrain {command} --help.")
        elif value := value if has_value else next(words, ""):
            options[name] = Path(value).expanduser()
        else:
            raise UsageError(f"--{name} needs a path, as in --{name}=PATH.")
    return paths, options


def _compare(arguments: list[str]) -> None:
    runs, options = _paths_and_options("compare", arguments, "csv")
    from vqtrain.training.compare import as_text, compare

    console.say(as_text(compare(runs, **options)))
    if options:
        console.say(f"Wrote {options['csv']}")


def _cache(arguments: list[str]) -> None:
    if arguments not in ([], ["clear"]):
        raise UsageError("Use `vqtrain cache` to show the caches' size, or `vqtrain cache clear` to empty them.")
    from vqtrain.data import caches

    if arguments:
        caches.clear()
    else:
        caches.show()


def _trials(arguments: list[str]) -> None:
    from vqtrain.evaluation.trials import run_trials

    policies, options = _paths_and_options("trials", arguments, "record")
    run_trials(policies, **options)


def _view(arguments: list[str]) -> None:
    if arguments and not arguments[0].startswith("-"):
        arguments = [f"--path={arguments[0]}", *arguments[1:]]
    config = layers.load(ViewConfig, *_split(arguments))
    import_extra("rerun", "view")
    from vqtrain.viewer.command import run_view

    run_view(config)


def _serve(arguments: list[str]) -> None:
    config = layers.load(ServeConfig, *_split(arguments))
    for module in ("websockets.asyncio", "msgpack"):
        import_extra(module, "serve")
    from vqtrain.control.server import run_server

    run_server(config)


def _ros(arguments: list[str]) -> None:
    n_ours = [*arguments, "--ros-args"].index("--ros-args")
    config = layers.load(RosConfig, *_split(arguments[:n_ours]))
    from vqtrain.control.ros import run_ros

    run_ros(config, arguments[n_ours:])


_COMMANDS = {
    "train": _train,
    "check": _check,
    "eval": _eval,
    "export": _export,
    "compare": _compare,
    "trials": _trials,
    "view": _view,
    "serve": _serve,
    "ros": _ros,
    "cache": _cache,
}


def _dispatch(arguments: list[str]) -> None:
    if arguments in (["-h"], ["--help"], ["help"]):
        console.say(OVERVIEW)
        return
    command = "train"
    if arguments and not arguments[0].startswith("-") and "=" not in arguments[0]:
        command = arguments.pop(0)
    if command not in _COMMANDS:
        raise UsageError(f"Unknown command '{command}'.{did_you_mean(command, _COMMANDS)} See vqtrain --help.")
    if {"-h", "--help", "--help=all"} & set(arguments):
        console.say(help_text(command, everything="--help=all" in arguments))
    elif "--version" in arguments:
        console.say(f"vqtrain {importlib.metadata.version('vqtrain')}")
    else:
        _COMMANDS[command](arguments)


def main(arguments: list[str]) -> int:
    """Run a command line, and return its exit status."""
    try:
        _dispatch(list(arguments))
    except VQTrainError as error:
        if not error.is_told_elsewhere:
            console.write(str(error) if error.exit_status > 128 else f"Error: {error}", sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        console.write("Interrupted.", sys.stderr)
        return 128 + signal.SIGINT
    return 0


def keep_freed_memory() -> None:
    """By default glibc hands large blocks back to the kernel, and every step then faults their pages in again."""
    trim_threshold = -1
    mmap_max = -4
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)


def _replace_closed_streams() -> None:
    """Otherwise the run's first file would get a stream's descriptor, and with it all that a library prints."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), number)
            setattr(sys, name, os.fdopen(number, "w" if number else "r"))


def run() -> None:
    _replace_closed_streams()
    # Importing torch creates a million long-lived objects, which the garbage collector would scan repeatedly.
    gc.set_threshold(50_000)
    keep_freed_memory()
    sys.exit(main(sys.argv[1:]))
