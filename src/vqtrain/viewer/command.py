"""Chooses what to show, and sends it to a window or a file."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import rerun as rr

from vqtrain import console
from vqtrain.config.commands import ViewConfig
from vqtrain.data.findings import name_episodes
from vqtrain.device import device_for_a_robot
from vqtrain.errors import UsageError
from vqtrain.files import PARTIAL, rename
from vqtrain.policy.weights import load_model
from vqtrain.recorder.feed import FeedReader
from vqtrain.recorder.folder import RecordingFolder, is_recording
from vqtrain.recorder.reading import RecordedEpisode
from vqtrain.registry import discover
from vqtrain.viewer import episodes
from vqtrain.viewer.timeline import Timeline

_POLL_SECONDS = 0.05
_OUTCOMES = {True: "success", False: "failure", None: "no outcome"}


def run_view(config: ViewConfig) -> None:
    if not (config.path or config.dataset.is_given):
        raise UsageError("Name a dataset or a recording: vqtrain view PATH")
    if config.save and config.save.suffix != ".rrd":
        raise UsageError(f"--save needs a file that ends in .rrd, not {config.save}.")
    if not config.save and sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        raise UsageError("There is no display for a window. Pass --save=FILE.rrd, and open that with `rerun FILE.rrd`.")
    if config.follow:
        _follow(config)
    elif config.path and is_recording(config.path):
        folder = RecordingFolder(config.path)
        shown = _chosen_of_recording(config, folder)
        if config.policy.path:
            _show_dataset(replace(config, episode=None, dataset=replace(config.dataset, episodes=shown)))
        else:
            _show_recording(config, folder, shown)
    else:
        _show_dataset(config)


def _chosen_of_recording(config: ViewConfig, folder: RecordingFolder) -> list[int]:
    saved = [episode for episode in folder.indices if episode not in config.dataset.exclude_episodes]
    shown = (config.dataset.episodes or saved[-episodes.N_SHOWN :]) if config.episode is None else [config.episode]
    if not saved or set(shown) - set(saved):
        held = name_episodes(saved) if saved else "no saved episode"
        raise UsageError(f"{folder.root} has {held}. Choose one with --episode, or pass --follow for a running one.")
    return shown


def _show_recording(config: ViewConfig, folder: RecordingFolder, shown: list[int]) -> None:
    console.say(f"Showing {name_episodes(shown)}.")
    with _opened(config.save) as stream:
        timeline = Timeline(stream, episodes.subject_of_recording(folder))
        for index in shown:
            episode = RecordedEpisode(folder, index)
            timeline.begin_episode(f"Episode {index}: {_OUTCOMES[episode.success]}. {episode.task}")
            for step in episodes.recorded_steps(episode):
                timeline.add(*step)


def _show_dataset(config: ViewConfig) -> None:
    model = None
    if config.policy.path:
        discover(config.discover_packages_path)
        model = load_model(config.policy.path, **config.policy.changes).to(device_for_a_robot(config.policy.device))
    dataset = episodes.load_episodes(config, model)
    console.say(f"Showing {name_episodes(dataset.episodes)}.")
    with _opened(config.save) as stream:
        timeline = Timeline(stream, episodes.subject_of_dataset(dataset))
        for episode in dataset.episodes:
            timeline.begin_episode(f"Episode {episode}")
            for step in episodes.demonstrated_steps(dataset, episode, model):
                timeline.add(*step)


def _follow(config: ViewConfig) -> None:
    if config.episode is not None or config.policy.path or not config.path:
        raise UsageError("--follow works only with a recording, as in: vqtrain view robot_runs --follow")
    folder = RecordingFolder.existing(config.path)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A background job ignores Ctrl+C.
    with _opened(config.save) as stream, contextlib.suppress(KeyboardInterrupt):
        timeline = Timeline(stream, episodes.subject_of_recording(folder))
        console.say(f"Following {folder.root}. Press Ctrl+C to stop.")
        followed = 0
        feed = None
        while True:
            feeds = folder.feeds()
            if (newest := max(feeds, default=0)) > followed:
                followed = newest
                feed = FeedReader(feeds[newest])
                title = f"An episode began at {time.strftime('%T', time.localtime(newest / 1e9))}."
                timeline.begin_episode(title)
                console.say(title)
            for step in feed.new_rows() if feed else ():
                timeline.add(*step)
            time.sleep(_POLL_SECONDS)


@contextlib.contextmanager
def _opened(file: Path | None) -> Iterator[rr.RecordingStream]:
    stream = rr.RecordingStream("vqtrain")
    if file is None:
        stream.connect_grpc(_start_viewer())
        yield stream
        stream.flush()
        return
    partial = file.with_name(f".{file.name}{PARTIAL}")
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
        stream.save(partial)
        try:
            yield stream
        finally:
            stream.disconnect()
        rename(partial, file)
    except OSError as error:
        raise UsageError(f"Cannot write {file}: {error.strerror or error}. Choose another --save.") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    console.say(f"Wrote {file}")


def _start_viewer() -> str:
    """Returns its address. Rerun's own `spawn` would listen on every network interface."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "rerun", "--bind=127.0.0.1", f"--port={port}"]
    # Rerun sends usage statistics to its makers, unless it finds itself in CI.
    viewer = subprocess.Popen(command, start_new_session=True, env=os.environ | {"CI": "1"})
    while viewer.poll() is None:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return f"rerun+http://127.0.0.1:{port}/proxy"
        time.sleep(_POLL_SECONDS)
    raise UsageError("Rerun could not open its window. Pass --save=FILE.rrd, and open that on another computer.")
