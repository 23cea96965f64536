"""What each rank tells the first about itself, and what the first concludes from it."""

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Literal, NamedTuple

from ds_train.recipe.schema import RunSection

BEAT_SECONDS = 0.5
_SILENCE_AFTER_A_LOST_CONNECTION = 3.0
_MAX_NAMED = 4


class Status(NamedTuple):
    name: str
    beat: int = 0
    marks: int = 0
    """Phases entered and passes run. Ranks in lock-step make the same marks."""
    phase: str = "starting"
    is_timed: bool = False
    place: str = ""
    """The file and line that it is running."""
    is_waiting: bool = False
    """Whether that is inside a collective."""
    collectives: int = 0
    """How many it has begun. NCCL's return at once, so a rank waits for them somewhere else."""
    has_lost_a_peer: bool = False
    failure: tuple[int, str] | None = None
    """Its exit status and its message."""
    writes: int = 0
    """Pieces of checkpoints written. They count as an advance."""
    rescue: Literal["", "wanted", "done", "failed"] = ""
    """Of the save that precedes the end of a job whose ranks all live."""


class Verdict(NamedTuple):
    status: int
    message: str


def lost(status: Status, how: str) -> Verdict:
    return Verdict(
        1,
        f"{status.name} {how}. It was {status.phase}. Its process or its host has died, or the "
        "network is down. Start the same command again to resume.",
    )


class Judge:
    """It counts beats and not seconds, so that a job which is suspended as a whole survives."""

    def __init__(self, settings: RunSection) -> None:
        self._settings = settings
        self._last: Sequence[Status] = ()
        self._silences: dict[int, float] = {}
        self._standstill = 0.0
        self._stuck: Verdict | None = None
        self.rescue: Literal["", "begun", "over"] = ""

    def consider(self, statuses: Sequence[Status]) -> Verdict | None:
        """Once for every beat."""
        last, self._last = self._last or statuses, statuses
        for rank, (old, new) in enumerate(zip(last, statuses, strict=True)):
            if new.failure:
                return Verdict(new.failure[0], f"{new.name}, while {new.phase}: {new.failure[1]}")
            silence = self._silences.get(rank, 0) + BEAT_SECONDS
            self._silences[rank] = silence if old.beat == new.beat else 0

        rank = max(self._silences, key=self._silences.__getitem__)
        limit = self._settings.silent_seconds
        if any(status.has_lost_a_peer for status in statuses):
            limit = min(limit, _SILENCE_AFTER_A_LOST_CONNECTION)
        if self._silences[rank] >= limit:
            return lost(statuses[rank], f"has been silent for {limit:g} s")

        is_still = all(
            (a.marks, a.writes) == (b.marks, b.writes) and (b.is_timed or self.rescue == "begun")
            for a, b in zip(last, statuses, strict=True)
        )
        self._standstill = self._standstill + BEAT_SECONDS if is_still else 0
        self._follow_rescue(statuses)
        return self._stuck if self.rescue == "over" else None

    def _follow_rescue(self, statuses: Sequence[Status]) -> None:
        minutes = self._settings.stuck_minutes or math.inf
        # After a standstill, it may be the disk that hangs, so a second one is not waited out.
        limit = min(60 * minutes, self._settings.silent_seconds if self._stuck else math.inf)
        has_stood_still, states = self._standstill >= limit, {each.rescue for each in statuses}
        if self.rescue == "begun":
            if has_stood_still or "failed" in states or states == {"done"}:
                self.rescue = "over"
        elif not self.rescue and (has_stood_still or "wanted" in states):
            self._stuck = _stuck(statuses, minutes) if has_stood_still else None
            self.rescue, self._standstill = "begun", 0


def _stuck(statuses: Sequence[Status], minutes: float) -> Verdict:
    """The others wait for whoever is furthest behind, and is not itself waiting."""
    how_far = attrgetter("marks", "collectives", "is_waiting")
    rear = min(map(how_far, statuses))
    behind = [status for status in statuses if how_far(status) == rear]
    names = ", ".join(status.name for status in behind[:_MAX_NAMED])
    names += f" and {len(behind) - _MAX_NAMED} more" if len(behind) > _MAX_NAMED else ""
    return Verdict(
        1,
        f"{names}: stuck for {minutes:g} minutes while {behind[0].phase}, at {behind[0].place}. "
        "Start the same command again to resume. If it is only slow, raise run.stuck_minutes.",
    )
