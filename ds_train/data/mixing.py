"""Taking turns by weight, without randomness or state."""

from collections.abc import Sequence


def whose_turn(weights: Sequence[float], turn: int) -> int:
    """Which of several weighted options takes turn number `turn`.

    Option i has its turns at the times (k + 1/2) / weight_i, so every stretch of turns, such as a
    batch, holds each option's share as nearly as whole numbers allow.
    """
    if len(weights) == 1:
        return 0
    # Jump to a time just before this turn, then walk the few turns that remain.
    time = max(turn - len(weights), 0) / sum(weights)
    taken = [int(time * weight + 0.5) for weight in weights]
    due = [(count + 0.5) / weight for count, weight in zip(taken, weights, strict=True)]
    for _ in range(turn - sum(taken)):
        option = due.index(min(due))
        taken[option] += 1
        due[option] = (taken[option] + 0.5) / weights[option]
    return due.index(min(due))
