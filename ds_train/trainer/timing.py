"""How long each stage of a step takes, and how evenly the ranks are loaded."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import NamedTuple

import torch
from torch.profiler import record_function

WAIT = "wait"


class StageClock:
    """A GPU runs behind the host, so there events in its stream are timed, once they are past."""

    def __init__(self, device: torch.device) -> None:
        self._is_gpu = device.type == "cuda"
        self._seconds = defaultdict[str, float](float)
        self._in_flight = deque[tuple[str, torch.cuda.Event, torch.cuda.Event]]()
        self.restart()

    def restart(self) -> None:
        self._started, self.data_wait = time.perf_counter(), 0.0

    @property
    def elapsed(self) -> float:
        """Since the last restart, as is `data_wait`. Both are the host's seconds."""
        return time.perf_counter() - self._started

    @contextmanager
    def paused(self, name: str) -> Iterator[None]:
        """Leaves the time of checkpoints, validation and previews out of the throughput."""
        before = self.elapsed
        with record_function(name):
            yield
        self._started = time.perf_counter() - before

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        before = self.elapsed
        with self.stage("data"):
            yield
        self.data_wait += self.elapsed - before

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """It has the same name in a profiler's trace."""
        with record_function(name):
            if self._is_gpu:
                start = _event()
                yield
                self._in_flight.append((name, start, _event()))
                self._read_events()
            else:
                started = time.perf_counter()
                yield
                self._seconds[name] += time.perf_counter() - started

    def collect(self) -> dict[str, float]:
        """Each stage's seconds since the last call."""
        if self._in_flight:
            self._in_flight[-1][2].synchronize()  # free once the losses have been read
            self._read_events()
        seconds, self._seconds = self._seconds, defaultdict(float)
        return dict(seconds)

    def _read_events(self) -> None:
        while self._in_flight and self._in_flight[0][2].query():
            name, start, end = self._in_flight.popleft()
            self._seconds[name] += start.elapsed_time(end) / 1000


def _event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


class Load(NamedTuple):
    """One rank's, since the last logged line."""

    seconds: Mapping[str, float]
    """By stage."""
    tokens: Sequence[float]
    """By step, as are the `flops`."""
    flops: Sequence[float]


def load_metrics(loads: Sequence[Load]) -> dict[str, float]:
    """From every rank's load."""
    num_steps = len(loads[0].tokens)
    line = {
        f"stage_seconds/{name}": fmean(load.seconds[name] for load in loads) / num_steps
        for name in loads[0].seconds
    }
    if len(loads) == 1:
        return line
    busy = [sum(load.seconds.values()) - load.seconds[WAIT] for load in loads]
    return line | {
        "imbalance/tokens": _imbalance([load.tokens for load in loads]),
        "imbalance/flops": _imbalance([load.flops for load in loads]),
        "imbalance/seconds": _imbalance([[seconds] for seconds in busy]),
        "imbalance/slowest_rank": busy.index(max(busy)),
    }


def _imbalance(by_rank: Sequence[Sequence[float]]) -> float:
    """Each step waits for its own busiest rank, so ranks that take turns do not even out."""
    by_step = list(zip(*by_rank, strict=True))
    even = sum(map(fmean, by_step))
    return sum(map(max, by_step)) / even if even else 1.0
