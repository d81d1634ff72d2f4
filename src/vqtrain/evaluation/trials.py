"""`vqtrain trials`: asks how each try on the robot went, and says which policy is better."""

import contextlib
import functools
import random
import re
import sys
import time
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import NamedTuple

from vqtrain import console
from vqtrain.errors import UsageError
from vqtrain.evaluation import chance
from vqtrain.evaluation.tally import Tally
from vqtrain.files import replace_file
from vqtrain.policy_io.lookup import load_policy
from vqtrain.recorder.folder import RecordingFolder, is_recording
from vqtrain.recorder.layout import policy_digest

_WORDS = {
    "y": ("y", "yes", "s", "success", "1"),
    "n": ("n", "no", "f", "fail", "failure", "0"),
    "x": ("x", "skip"),
    "u": ("u", "undo"),
    "q": ("q", "quit"),
}
_KEYS = "y success, n failure, x skip, u undo, q quit; then press Enter"


def _answers() -> Iterator[str]:
    """One of the keys for each line, or empty text if it is not understood. A script may give several letters."""
    for line in sys.stdin:
        typed = line.strip().lower()
        if key := next((key for key, words in _WORDS.items() if typed in words), None):
            yield key
        elif not sys.stdin.isatty() and set(typed) <= {*_WORDS, " "}:
            yield from typed.replace(" ", "")
        else:
            yield ""


def read_trials(policy: str | Path) -> list[bool]:
    return Tally.of(policy).outcomes()


def summary(tallies: list[Tally]) -> list[str]:
    outcomes = {tally.name: tally.outcomes() for tally in tallies}
    rates = [
        f"{name}: {chance.rate_in_words(results)} {'trial' if len(results) == 1 else 'trials'}"
        for name, results in outcomes.items()
        if results
    ]
    return rates + [difference["text"] for difference in chance.differences(outcomes)]


def section_for(run: Path) -> str:
    """The trials section of a run's report. An unreadable line must not stop the report."""
    try:
        return as_html(summary([Tally.of(run)]))
    except UsageError as error:
        return as_html([str(error)])


def as_html(lines: list[str]) -> str:
    body = "".join(f"<p>{escape(line)}</p>" for line in lines)
    heading = "<h2>Trials on the robot</h2>" if lines else ""
    return f'<section id="trials">{heading}{body}</section>'


def _update_report(run: Path, lines: list[str]) -> None:
    with contextlib.suppress(OSError):
        page = (run / "report.html").read_bytes()
        section = as_html(lines).encode(errors="replace")
        replace_file(run / "report.html", re.sub(rb'<section id="trials">.*?</section>', lambda _: section, page))


class _Trial(NamedTuple):
    tally: Tally
    started: int | None = None  # identifies its recorded episode
    question: str | None = None  # for an episode that was recorded earlier


@functools.cache
def _digest_of(tally: Tally) -> str | None:
    try:
        return policy_digest(load_policy(Path(tally.name)).weights)
    except UsageError:
        return None  # It is not one of ours.


def _unanswered(tallies: list[Tally], recording: RecordingFolder) -> list[_Trial]:
    """The saved episodes of these policies that have no outcome."""
    episodes = recording.listed()
    by_digest = {_digest_of(tally): tally for tally in tallies}
    # A plain name tells nothing about the weights. It is clear only with one name and one recorded policy.
    if len(tallies) == 1 and not tallies[0].weights and len({episode.policy for episode in episodes}) == 1:
        by_digest[episodes[0].policy] = tallies[0]
    unanswered = [episode for episode in episodes if episode.success is None]
    trials = [
        _Trial(
            by_digest[episode.policy],
            episode.started,
            f"Episode {episode.number}, from {_when(episode.started)}, policy",
        )
        for episode in unanswered
        if episode.policy in by_digest
    ]
    if n_of_others := len(unanswered) - len(trials):
        console.say(f"Skipped: {console.count(n_of_others, 'episode')} recorded by other policies.")
    return trials


def _when(started: int) -> str:
    return time.strftime("%F %T", time.localtime(started / 1e9))


def _episode_of(tally: Tally, recording: RecordingFolder, asked_at: int, was_running: list[int]) -> int | None:
    """The start of the trial's longest episode. Putting the arm back often begins another, short one."""
    digest = _digest_of(tally)
    # In this order, an episode that is saved meanwhile is in at least one of the lists.
    candidates = [
        episode
        for episode in [*recording.in_progress(), *recording.listed()]
        if (episode.started > asked_at or episode.started in was_running)
        and episode.success is None
        and (episode.policy == digest or not tally.weights)
    ]
    if not candidates:
        console.say("  No episode of this policy was recorded during the trial. The outcome still counts.")
        return None
    started = max(candidates, key=lambda episode: episode.length).started
    console.say(f"  The outcome is saved with the episode from {_when(started)}.")
    return started


def _next_trial(tallies: list[Tally]) -> _Trial:
    """Chooses among the policies with the fewest trials, so that the order is balanced but unpredictable."""
    counts = {tally: len(tally.outcomes()) for tally in tallies}
    return _Trial(random.choice([tally for tally in tallies if counts[tally] == min(counts.values())]))


def run_trials(policies: list[Path], record: Path | None = None) -> None:
    """`record` is a recording, whose episodes get the outcomes too."""
    if misplaced := list(filter(is_recording, policies)):
        raise UsageError(f"{misplaced[0]} is a recording. Name its policy: vqtrain trials RUN --record={misplaced[0]}")
    tallies = list(map(Tally.of, policies))
    if not tallies or len({(tally.folder.resolve(), tally.step) for tally in tallies}) < len(tallies):
        raise UsageError("Name each policy once: vqtrain trials POLICY [POLICY...]. See vqtrain trials --help.")
    recording = RecordingFolder.existing(record) if record else None
    for tally in tallies:
        if not Path(tally.name).is_dir():
            console.say(console.one_line(f"{tally.name} is not a folder, so its trials are kept in {tally.path}."))
    try:
        _ask(tallies, recording)
    finally:
        for tally in tallies:
            _update_report(tally.folder, summary(tallies))


def _ask(tallies: list[Tally], recording: RecordingFolder | None) -> None:
    waiting = _unanswered(tallies, recording) if recording else []
    if not waiting:
        console.say("Set up the scene before you look at which policy is next. This keeps the comparison fair.")
    done: list[_Trial] = []
    answers = _answers()
    while True:
        trial = waiting.pop(0) if waiting else _next_trial(tallies)
        asked_at = time.time_ns()
        was_running = [episode.started for episode in recording.in_progress()] if recording else []
        question = trial.question or f"Trial {len(trial.tally.outcomes()) + 1}: run"
        console.say(f"{question} {console.one_line(trial.tally.name)}  [{_KEYS}]")
        while not (key := next(answers, "q")) or (key == "u" and not done):
            console.say(f"Type one of: {_KEYS}.")
        if key == "q":
            return
        if key == "u":
            undone = done.pop()
            undone.tally.append(undo=True)
            if recording and undone.started:
                recording.set_outcome(undone.started, None)
            # A recorded episode can be asked about again.
            waiting[:0] = [again for again in (undone, trial) if again.started]
        elif key != "x":
            trial.tally.append(success=key == "y")
            if recording and (started := trial.started or _episode_of(trial.tally, recording, asked_at, was_running)):
                recording.set_outcome(started, key == "y")
                trial = trial._replace(started=started, question=trial.question or "The same episode again, policy")
            done.append(trial)
        console.say("\n".join(f"  {console.one_line(line)}" for line in summary(tallies)))
