"""Numbering a dataset's tasks, and noticing sentences that cannot serve as tasks."""

import difflib
import itertools

import numpy as np
from numpy.typing import NDArray

from vqtrain import shell
from vqtrain.data.dataset import Dataset
from vqtrain.data.findings import Findings, name_episodes
from vqtrain.errors import UsageError
from vqtrain.runtime.sentences import TaskNumbers, nearest_known, plain, words_of

_WITH_A_COMMA = '["a, b"]'
_MOST_COMPARED = 300


def number_tasks(sentences: list[str], known: list[str]) -> tuple[list[str], NDArray[np.int64]]:
    """The `known` tasks, then the new ones as first written; and each sentence's number among them, from 1."""
    task_numbers = TaskNumbers(known)
    numbers = {
        text: task_numbers.find(text) or task_numbers.add(text) for text in dict.fromkeys(sentences) if plain(text)
    }
    return task_numbers.tasks, np.array([numbers.get(sentence, 0) for sentence in sentences], np.int64)


def check_choice(chosen: list[str], seen: set[str]) -> None:
    for sentence in chosen:
        if words_of(sentence) not in map(words_of, seen):
            known = sorted(seen - {""})
            raise UsageError(
                f"--dataset.tasks names {sentence!r}, which no episode has. "
                + (nearest_known(sentence, known) if known else "The data names no task: remove the flag.")
                + f" Quote a sentence that has a comma: {shell.quoted(_WITH_A_COMMA)}."
            )


def check_tasks(dataset: Dataset, findings: Findings) -> None:
    groups = dataset.episodes_by_task
    tasks = {dataset.tasks[number - 1]: episodes for number, episodes in groups.items() if number}
    if len(tasks) < 2:
        return
    if 0 in groups:
        findings.warn(
            f"No task is named for {name_episodes(groups[0])}, so no task sentence will select that behaviour."
        )
    if len(tasks) >= max(3, 0.8 * len(dataset.episodes)):
        findings.warn(
            f"{len(dataset.episodes)} episodes have {len(tasks)} different sentences, so the policy would learn each "
            "from about one episode. Give the episodes of a task one sentence, or pass --policy.use_tasks=false."
        )
    for first, second in itertools.combinations(list(tasks)[:_MOST_COMPARED], 2):
        if _is_typo(plain(first), plain(second)):
            findings.warn(
                f"The tasks {first!r} and {second!r} seem to differ by a typo, and count as two. If they are the same "
                "task, correct the sentence in the dataset's tables of tasks and episodes.",
                min(tasks[first], tasks[second], key=len),
            )


def _is_typo(first: str, second: str) -> bool:
    """Whether they differ only in spacing, punctuation or one letter of a word. A different number is never a typo."""
    if [*filter(str.isalnum, first)] == [*filter(str.isalnum, second)]:
        return True
    ours = first.split()
    theirs = second.split()
    if len(ours) != len(theirs) or len(pairs := [p for p in zip(ours, theirs, strict=True) if p[0] != p[1]]) != 1:
        return False
    word, other = pairs[0]
    longest = max(len(word), len(other))
    shared = sum(block.size for block in difflib.SequenceMatcher(None, word, other).get_matching_blocks())
    return longest > 2 and shared == longest - 1 and not any(map(str.isdigit, word + other))
