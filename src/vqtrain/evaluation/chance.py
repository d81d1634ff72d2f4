"""Whether a difference between two policies' outcomes is more than chance, however often one looks.

Their nth trials are a pair. Were the policies alike, a pair that only one wins would go to either as by a fair coin.
The evidence is the odds of a biased coin, mixed over all biases, against that. By Ville's inequality, a fair coin ever
brings it to 20 with a probability of at most 5%.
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


def _more_needed(first: Sequence[bool], second: Sequence[bool], wins: int, losses: int, bar: float) -> int | None:
    """Trials of each, if the rates so far go on. None if that is too many to be of use."""
    ours, theirs = ((sum(own) + 0.5) / (len(own) + 1) for own in (first, second))
    enough = (
        n
        for n in range(1, _MOST_TRIALS)
        if _log_odds(wins + n * ours * (1 - theirs), losses + n * theirs * (1 - ours)) >= bar
    )
    return next(enough, None)


def differences(outcomes: dict[str, list[bool]]) -> list[dict[str, Any]]:
    """For each two policies: the `better` one or None, the `more_trials` that would tell, and that in words."""
    pairs = list(itertools.combinations([name for name in outcomes if outcomes[name]], 2))
    found = []
    for first, second in pairs:
        bar = math.log(_ODDS * len(pairs))
        both = list(zip(outcomes[first], outcomes[second], strict=False))
        wins = both.count((True, False))
        losses = both.count((False, True))
        better = (first if wins > losses else second) if _log_odds(wins, losses) >= bar else None
        n_more = None
        if better:
            text = f"{better} is better than {second if better == first else first}, by more than chance."
        else:
            n_more = _more_needed(outcomes[first], outcomes[second], wins, losses, bar)
            outlook = (
                f"About {n_more} more trials of each would tell."
                if n_more
                else "They seem too alike for trials to tell."
            )
            text = f"The difference between {first} and {second} may be chance. {outlook}"
        found.append({"runs": [first, second], "better": better, "more_trials": n_more, "text": text})
    return found
