"""A sequential test of whether two policies' success rates differ. It stays valid however often it is checked.

The nth trials of the two form a pair. If the policies are equally good, a pair with one winner is a fair coin flip.
The evidence is the likelihood ratio of a biased coin, averaged over all biases, to a fair one. By Ville's inequality,
the probability that a fair coin ever brings it to 20 is at most 5%.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

_ODDS = 20
_MOST_TRIALS = 2000


def wilson_interval(successes: int, trials: int) -> list[float]:
    """The 95% interval of a success rate. Unlike the normal approximation, it holds at 0 and at 100%."""
    z = 1.959964
    centre = (successes + z**2 / 2) / (trials + z**2)
    half = z * math.sqrt(successes * (trials - successes) / trials + z**2 / 4) / (trials + z**2)
    return [centre - half if successes else 0.0, centre + half if successes < trials else 1.0]


def rate_in_words(outcomes: Sequence[bool]) -> str:
    low, high = wilson_interval(sum(outcomes), len(outcomes))
    return f"{sum(outcomes) / len(outcomes):.0%} ({low:.0%} to {high:.0%}) of {len(outcomes)}"


def _log_odds(wins: float, losses: float) -> float:
    return (
        (wins + losses) * math.log(2) + math.lgamma(wins + 1) + math.lgamma(losses + 1) - math.lgamma(wins + losses + 2)
    )


def _more_needed(first: Sequence[bool], second: Sequence[bool], wins: int, losses: int, threshold: float) -> int | None:
    """How many more trials of each are needed at the current rates. None if that is impractically many."""
    ours = (sum(first) + 0.5) / (len(first) + 1)
    theirs = (sum(second) + 0.5) / (len(second) + 1)
    enough = (
        n
        for n in range(1, _MOST_TRIALS)
        if _log_odds(wins + n * ours * (1 - theirs), losses + n * theirs * (1 - ours)) >= threshold
    )
    return next(enough, None)


def differences(outcomes: dict[str, list[bool]]) -> list[dict[str, Any]]:
    """For each pair of policies: the `better` one or None, the `more_trials` needed to decide, and a `text`."""
    pairs = list(itertools.combinations([name for name in outcomes if outcomes[name]], 2))
    found = []
    for first, second in pairs:
        threshold = math.log(_ODDS * len(pairs))
        both = list(zip(outcomes[first], outcomes[second], strict=False))
        wins = both.count((True, False))
        losses = both.count((False, True))
        better = (first if wins > losses else second) if _log_odds(wins, losses) >= threshold else None
        n_more = None
        if better:
            text = (
                f"{better} is better than {second if better == first else first}. The difference is too large to be "
                "chance."
            )
        else:
            n_more = _more_needed(outcomes[first], outcomes[second], wins, losses, threshold)
            outlook = (
                f"About {n_more} more trials of each are needed to decide."
                if n_more
                else "So far their rates are too close to estimate how many more trials are needed."
            )
            text = f"The difference between {first} and {second} may be chance. {outlook}"
        found.append({"runs": [first, second], "better": better, "more_trials": n_more, "text": text})
    return found
