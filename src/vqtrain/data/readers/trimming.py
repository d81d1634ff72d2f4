"""`--dataset.trim_end`: leaves out the ends of episodes, where a person may already be resetting the scene."""

from vqtrain.data.findings import Findings
from vqtrain.data.recording import Marks, Recording
from vqtrain.errors import UsageError

Trims = dict[str, float] | float


def check_trimmed_episodes(trims: Trims, n_episodes: int) -> None:
    known = set(map(str, range(n_episodes)))
    if isinstance(trims, dict) and (unknown := [episode for episode in trims if episode not in known]):
        raise UsageError(f"--dataset.trim_end names the episode {unknown[0]}, but the data has 0 to {n_episodes - 1}.")


def trim_ends(recording: Recording, trims: Trims, findings: Findings) -> None:
    for episode, marks in recording.marks.items():
        seconds = trims.get(str(episode), 0) if isinstance(trims, dict) else trims
        if (length := len(marks.roles) - round(seconds * recording.fps)) == len(marks.roles):
            continue
        if length < 2:
            findings.problem(f"--dataset.trim_end leaves nothing of episode {episode}. Lower it.", [episode])
            continue
        recording.episodes[episode] = {key: values[:length] for key, values in recording.episodes[episode].items()}
        recording.sentences[episode] = recording.sentences[episode][:length]
        recording.marks[episode] = Marks(marks.roles[:length], marks.follows_a_gap[:length])
        for files in recording.cameras.values():
            for file in (file for file in files if episode in file.frames):
                file.frames[episode] = file.frames[episode][:length]
