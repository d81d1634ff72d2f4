"""The `vqtrain` command. Each subcommand imports its own machinery, so that `--help` and mistakes answer at once."""

import gc
import importlib.metadata
import signal
import sys

from vqtrain import console
from vqtrain.cli.help import CONFIGS, help_text
from vqtrain.cli.layers import plain_config, train_config
from vqtrain.config.commands import EvalConfig, ExportConfig
from vqtrain.errors import UsageError, VQTrainError, did_you_mean


def _train(arguments: list[str]) -> None:
    config = train_config(arguments)
    config.validate()
    from vqtrain.training.run import train

    if config.dataset.is_demo:
        console.say("This is the demo: learning from scripted demonstrations to pass an obstacle on either side.")
    train(config)
    if config.dataset.is_demo:
        console.say("That was the demo. To train on your own data: vqtrain --dataset.root=PATH/TO/DATASET")


def _check(arguments: list[str]) -> None:
    config = train_config(arguments)
    if config.dataset.is_demo and not any("demo" in argument for argument in arguments):
        raise UsageError("Name the dataset to check: --dataset.root=DIR or --dataset.repo_id=USER/NAME.")
    from vqtrain.training.check import check

    check(config)


def _eval(arguments: list[str]) -> None:
    config = plain_config(EvalConfig, arguments)
    from vqtrain.evaluation.command import evaluate

    evaluate(config)


def _export(arguments: list[str]) -> None:
    config = plain_config(ExportConfig, arguments)
    from vqtrain.export.command import export

    export(config)


def _dispatch(arguments: list[str]) -> None:
    command = (
        arguments.pop(0) if arguments and not arguments[0].startswith("-") and "=" not in arguments[0] else "train"
    )
    if command not in CONFIGS:
        raise UsageError(f"Unknown command '{command}'.{did_you_mean(command, CONFIGS)} See vqtrain --help.")
    if {"-h", "--help", "--help=all"} & set(arguments):
        console.say(help_text(command, everything="--help=all" in arguments))
    elif "--version" in arguments:
        console.say(f"vqtrain {importlib.metadata.version('vqtrain')}")
    else:
        {"train": _train, "check": _check, "eval": _eval, "export": _export}[command](arguments)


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


def run() -> None:
    # Importing torch makes a million lasting objects, which the collector would scan again and again.
    gc.set_threshold(50_000)
    sys.exit(main(sys.argv[1:]))
