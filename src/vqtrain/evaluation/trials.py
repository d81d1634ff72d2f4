"""`vqtrain trials`: asks how each try on the robot went, and says which policy is better."""

import contextlib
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
from vqtrain.recorder.folder import RecordingFolder
from vqtrain.recorder.layout import policy_digest

_WORDS = {
    "y": ("y", "yes", "s", "success", "1"),
    "n": ("n", "no", "f", "fail", "failure", "0"),
    "x": ("x", "skip"),
    "u": ("u", "undo"),
    "q": ("q", "quit"),
}
_KEYS = "y success, n failure, x skip, u undo the last, q quit; then Enter"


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
    rates = [f"{name}: {chance.rate_in_words(results)} trials" for name, results in outcomes.items() if results]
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


def _digest_of(tally: Tally) -> str | None:
    try:
        return policy_digest(load_policy(Path(tally.name)).weights)
    except UsageError:
        return None  # It is not one of ours.


def _unanswered(tallies: list[Tally], recording: RecordingFolder) -> list[_Trial]:
    """The saved episodes of these policies that have no outcome."""
    by_digest = {_digest_of(tally): tally for tally in tallies}
    trials = []
    n_of_others = 0
    for episode in recording.listed():
        # A plain name tells nothing about the weights. Alone, it can only mean the policy that was recorded.
        tally = by_digest.get(episode.policy, by_digest.get(None) if len(tallies) == 1 else None)
        if episode.success is None and tally:
            when = time.strftime("%F %T", time.localtime(episode.started / 1e9))
            trials.append(_Trial(tally, episode.started, f"Episode {episode.number}, recorded at {when}, of"))
        elif episode.success is None:
            n_of_others += 1
    if n_of_others:
        console.say(f"Not asked about: {console.count(n_of_others, 'episode')} of other policies.")
    return trials


def _episode_since(recording: RecordingFolder, since: int) -> int | None:
    """The start of the latest episode, saved or still running, if it began after `since`."""
    # In this order, an episode that is saved meanwhile is in at least one of the lists.
    latest = max([*recording.running_starts(), *(episode.started for episode in recording.listed())], default=0)
    if latest > since:
        return latest
    console.say("  No episode was recorded during this trial. The outcome still counts.")
    return None


def _next_trial(tallies: list[Tally]) -> _Trial:
    """Chooses among the policies with the fewest trials, so that the order is balanced but unpredictable."""
    counts = {tally: len(tally.outcomes()) for tally in tallies}
    return _Trial(random.choice([tally for tally in tallies if counts[tally] == min(counts.values())]))


def run_trials(policies: list[Path], record: Path | None = None) -> None:
    """`record` is a recording, whose episodes get the outcomes too."""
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
        console.say("Set up the scene first, and only then check which policy is next.")
    done: list[_Trial] = []
    answers = _answers()
    while True:
        trial = waiting.pop(0) if waiting else _next_trial(tallies)
        asked_at = time.time_ns()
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
            if recording and (started := trial.started or _episode_since(recording, asked_at)):
                recording.set_outcome(started, key == "y")
                trial = trial._replace(started=started, question=trial.question or "The same episode of")
            done.append(trial)
        console.say("\n".join(f"  {console.one_line(line)}" for line in summary(tallies)))
