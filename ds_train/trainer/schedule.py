"""The learning rate over time."""

import math

from ds_train.recipe.train_schema import ScheduleSection


def rate_factor(schedule: ScheduleSection, update: int, total: int) -> float:
    """The fraction of each part's peak rate for an update, counted from 0 of `total`."""
    # Rounded first, because 0.29 * 100 falls just short of 29.
    warmup = schedule.warmup_steps or int(round((schedule.warmup_ratio or 0) * total, 6))
    if update < warmup:
        return schedule.start + (1 - schedule.start) * update / warmup
    if schedule.kind == "constant":
        return 1.0
    end = int(round(schedule.decay_ratio * total, 6))
    done = min((update - warmup) / max(end - warmup, 1), 1.0)
    left = 1 - done if schedule.kind == "linear" else (1 + math.cos(math.pi * done)) / 2
    return schedule.floor + (1 - schedule.floor) * left
