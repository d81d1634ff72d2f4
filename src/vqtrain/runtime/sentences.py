"""Maps a sentence to the number of a known task. 0 means no task, and the known tasks count from 1."""

import difflib
import functools
import re
import unicodedata
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from .inputs import BadInput, Refusal
from .spec import Spec

_SENTENCES_REMEMBERED = 1024
# Between letters only, since beside a number it may be a sign.
_JOINER = re.compile(r"(?<=[^\W\d_])[-_](?=[^\W\d_])")


def plain(sentence: str) -> str:
    """Normalize case and spacing, and drop a final full stop."""
    return " ".join(unicodedata.normalize("NFKC", sentence).casefold().split()).removesuffix(".").rstrip()


def words_of(sentence: str) -> str:
    """The same for "pick-place", "pick_place" and "Pick place", because people retype a task for each recording."""
    return _JOINER.sub(" ", plain(sentence))


class TaskNumbers:
    """Finds a sentence among tasks. An exact match wins, because a saved policy may treat two variants as two tasks."""

    def __init__(self, tasks: Iterable[str]) -> None:
        self.tasks: list[str] = []
        self._numbers: dict[str, int] = {}
        for task in tasks:
            self.add(task)

    def add(self, task: str) -> int:
        self.tasks.append(task)
        number = self._numbers[plain(task)] = len(self.tasks)
        self._numbers.setdefault(words_of(task), number)
        return number

    def find(self, sentence: str) -> int:
        return self._numbers.get(plain(sentence)) or self._numbers.get(words_of(sentence), 0)


def nearest_known(sentence: str, known: Iterable[str]) -> str:
    def similarity(other: str) -> tuple[int, float]:
        ours = plain(sentence)[:300]
        theirs = plain(other)[:300]
        shared_words = set(re.findall(r"\w+", ours)) & set(re.findall(r"\w+", theirs))
        return len(shared_words), difflib.SequenceMatcher(None, ours, theirs).ratio()

    return "The nearest known: " + "; ".join(map(repr, sorted(known, key=similarity, reverse=True)[:3])) + "."


class TaskBook:
    def __init__(self, spec: Spec, warn: Callable[[str], None], force: bool = False) -> None:
        self.spec = spec
        self.warn = warn
        self.force = force
        self._known = TaskNumbers(spec["tasks"])
        # Cached, so that each sentence causes at most one warning.
        self._number = functools.lru_cache(_SENTENCES_REMEMBERED)(self._look_up)

    def numbers(self, sentences: list[str]) -> NDArray[np.int64]:
        return np.array([self._number(plain(sentence)) if self._known.tasks else 0 for sentence in sentences], np.int64)

    def _look_up(self, sentence: str) -> int:
        tasks = self.spec["tasks"]
        if number := self._known.find(sentence):
            return number
        if not sentence:
            text = f"No task is given, and the policy has {len(tasks)}: {'; '.join(map(repr, tasks[:20]))}."
            if not self.force:
                raise Refusal(f"{text} Put one in the observation's 'task'.")
            self.warn(f"{text} The policy will mix these tasks.")
            return 0
        raise BadInput(f"The policy does not know the task {sentence[:300]!r}. {nearest_known(sentence, tasks)}")
