"""Taking turns by weight, without randomness or state."""

import itertools
from collections.abc import Iterator, Sequence


def whose_turn(weights: Sequence[float], turn: int) -> int:
    """Which of several weighted options takes turn number `turn`.

    Option i has its turns at the times (k + 1/2) / weight_i, so every stretch of turns, such as a
    batch, holds each option's share as nearly as whole numbers allow.
    """
    return 0 if len(weights) == 1 else next(turns_from(weights, turn))


def turns_from(weights: Sequence[float], turn: int) -> Iterator[int]:
    """`whose_turn` for this turn and each one after it."""
    # Jump to a time just before this turn, then walk the few turns that remain.
    time = max(turn - len(weights), 0) / sum(weights)
    taken = [int(time * weight + 0.5) for weight in weights]
    due = [(count + 0.5) / weight for count, weight in zip(taken, weights, strict=True)]
    for current in itertools.count(sum(taken)):
        option = due.index(min(due))
        if current >= turn:
            yield option
        taken[option] += 1
        due[option] = (taken[option] + 0.5) / weights[option]
