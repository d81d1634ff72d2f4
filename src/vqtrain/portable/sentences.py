"""From the sentence that a policy is given to the task that it knows. Task 0 is none; the known ones count from 1."""

import difflib
import functools
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .inputs import BadInput, Refusal
from .spec import Spec

# The cosine below which two sentences are about different things.
_LEAST_LIKENESS = 0.4
# From 0 midway between two tasks, to 1 at the nearer one.
_LEAST_LEAD = 0.8
_SENTENCES_REMEMBERED = 1024
# Between letters only, since beside a number it may be a sign.
_JOINER = re.compile(r"(?<=[^\W\d_])[-_](?=[^\W\d_])")


def plain(sentence: str) -> str:
    """Without what does not matter: case, spacing and a final full stop."""
    return " ".join(unicodedata.normalize("NFKC", sentence).casefold().split()).removesuffix(".").rstrip()


def words_of(sentence: str) -> str:
    """One for "pick-place", "pick_place" and "Pick place", as people type a task anew for each recording."""
    return _JOINER.sub(" ", plain(sentence))


class TaskNumbers:
    """Finds a sentence among tasks. The very spelling comes first, since a stored policy may know two as two tasks."""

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
    def likeness(other: str) -> tuple[int, float]:
        ours, theirs = plain(sentence)[:300], plain(other)[:300]
        shared_words = set(re.findall(r"\w+", ours)) & set(re.findall(r"\w+", theirs))
        return len(shared_words), difflib.SequenceMatcher(None, ours, theirs).ratio()

    return "The nearest known: " + "; ".join(map(repr, sorted(known, key=likeness, reverse=True)[:3])) + "."


@functools.cache
def _encoder(name: str) -> tuple[Any, Any]:
    try:
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        with torch.random.fork_rng(devices=[]):
            model = transformers.AutoModel.from_pretrained(name, use_safetensors=True, trust_remote_code=False)
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False), model.requires_grad_(False)
    except ImportError as error:
        raise BadInput('The task encoder needs an extra. Add it with: pip install "vqtrain[language]"') from error
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise BadInput(f"Cannot load the task encoder {name}: {reason} Check its name and the network.") from error


def embed(encoder: str, sentence: str) -> NDArray[np.float32]:
    """The mean of its tokens' vectors, at length 1. `encoder` is a Hub id or a folder."""
    tokenizer, model = _encoder(encoder)
    tokens = tokenizer(plain(sentence), return_tensors="pt", truncation=True, max_length=128)
    vector: NDArray[np.float32] = model(**tokens).last_hidden_state[0].mean(dim=0).float().numpy()
    return vector / np.linalg.norm(vector)


def _words(sentence: str) -> list[str]:
    return re.findall(r"[^\W_]+", plain(sentence)[:300])


def _names_another_thing(sentence: str, task: str) -> bool:
    """Whether it repeats the task word for word from its verb on, but puts other words in the place of some."""
    ours, theirs = _words(sentence), _words(task)
    changes = [own for own in difflib.SequenceMatcher(None, theirs, ours).get_opcodes() if own[0] != "equal"]
    n_replaced = sum(end - start for kind, start, end, _, _ in changes if kind == "replace")
    return (
        bool(changes)
        and all(kind == "replace" and start > 0 for kind, start, *_ in changes)
        and 3 * n_replaced <= len(theirs)
    )


def _is_in_between(
    sentence: str, tasks: list[str], likeness: NDArray[np.float64], vectors: NDArray[np.float64]
) -> bool:
    """Whether it lacks what sets its nearest task apart from another one: "green" is neither red nor blue."""
    best = int(likeness.argmax())
    is_near_too = likeness[best] - likeness < _LEAST_LEAD * likeness[best] * (1 - vectors @ vectors[best])
    telling = [set(_words(tasks[best])) - set(_words(tasks[other])) for other in np.flatnonzero(is_near_too)]
    return any(words and words.isdisjoint(_words(sentence)) for words in telling)


class TaskBook:
    def __init__(self, spec: Spec, warn: Callable[[str], None], force: bool = False) -> None:
        self.spec, self.warn, self.force = spec, warn, force
        self._known = TaskNumbers(spec["tasks"])
        # So that each sentence is encoded, and spoken of, once.
        self._number = functools.lru_cache(_SENTENCES_REMEMBERED)(self._look_up)

    def numbers(self, sentences: list[str]) -> NDArray[np.int64]:
        return np.array([self._number(plain(sentence)) if self._known.tasks else 0 for sentence in sentences], np.int64)

    def _look_up(self, sentence: str) -> int:
        tasks, encoder = self.spec["tasks"], self.spec["task_encoder"]
        if number := self._known.find(sentence):
            return number
        if not sentence:
            text = f"No task is given, and the policy has {len(tasks)}: {'; '.join(map(repr, tasks[:20]))}."
            if not self.force:
                raise Refusal(f"{text} Put one in the observation's 'task'.")
            self.warn(f"{text} It acts as a blend of them.")
            return 0
        refusal = f"The policy does not know the task {sentence[:300]!r}. {nearest_known(sentence, tasks)}"
        if not encoder:
            raise BadInput(f"{refusal} To follow other wordings, train with --policy.task_encoder.")
        try:
            likeness = np.array(self.spec["task_vectors"]) @ embed(encoder, sentence)
        except BadInput as error:
            raise BadInput(f"{refusal} {error}") from error
        if likeness.max() < _LEAST_LIKENESS:
            raise BadInput(f"{refusal} None of its tasks means anything like it.")
        vectors, nearest = np.array(self.spec["task_vectors"]), tasks[likeness.argmax()]
        if _names_another_thing(sentence, nearest) or _is_in_between(sentence, tasks, likeness, vectors):
            raise BadInput(f"{refusal} This may name something else. If you mean one of those, use its words.")
        self.warn(f"The new wording {sentence!r} is taken for the task {tasks[likeness.argmax()]!r}.")
        return int(likeness.argmax()) + 1
