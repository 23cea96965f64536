"""Ends the whole job, naming the rank and its phase, when one has failed, died or got stuck.

Ranks report through the rendezvous store, from a thread, so it works while collectives hang.
"""

import itertools
import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, Literal, NoReturn, Self

import psutil
import torch.distributed as dist

from ds_train.distributed.heartbeats import BEAT_SECONDS, Judge, Status, Verdict, lost
from ds_train.distributed.ranks import Ranks
from ds_train.errors import UserError, ending_of, first_line, report
from ds_train.processes import has_ended, siblings
from ds_train.recipe.schema import RunSection
from ds_train.terminal import echo, echo_error, echo_traceback

_MEETING_MINUTES = 20
_SECONDS_FOR_A_VERDICT = 10


class Watchdog:
    def __init__(
        self, ranks: Ranks, settings: RunSection, launchers: Sequence[psutil.Process] = ()
    ) -> None:
        self.ranks, self._settings = ranks, settings
        threading.Thread(target=_follow, args=(launchers,), daemon=True).start()
        self._store = _meet(ranks)
        self._status = Status(f"rank {ranks.rank} on {socket.gethostname()}")
        self._first_rank = Status("rank 0")
        self._unheard_seconds = 0.0
        self._exchanges, self._beats = itertools.count(), itertools.count(1)
        self._is_over = threading.Event()
        self._talker = threading.Thread(target=self._talk, daemon=True)
        self._has_lost_a_peer = self._were_all_alive = False
        self._writes = 0
        self.on_rescue: Callable[[], None] | None = None
        """Saves what it can, without collectives. Every rank calls it, from another thread."""
        self._rescue: Literal["", "wanted", "done", "failed"] = ""
        self._rescuer = threading.Thread(target=self._run_rescue, daemon=True)
        self._rescue_is_over = threading.Event()
        host = socket.gethostname()
        self._neighbours = siblings(
            pid for at, pid in self.gather([host, os.getpid()]) if at == host
        )

    def __enter__(self) -> Self:
        self._talker.start()
        threading.Thread(target=self._guard, daemon=True).start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            if error is not None and self.ranks.count > 1 and not self._is_over.is_set():
                self._tell_of(error)
        finally:
            self._is_over.set()

    def enter(self, phase: str, is_timed: bool = True) -> None:
        """Every rank enters the same phases. One that is not timed may take any time."""
        self._status = self._status._replace(phase=phase, is_timed=is_timed)
        self.mark()

    @property
    def phase(self) -> str:
        return self._status.phase

    def mark(self, *_: Any) -> None:
        self._status = self._status._replace(marks=self._status.marks + 1)

    def mark_write(self) -> None:
        self._writes += 1

    def rescue(self) -> None:
        """For a rank that has failed: all save before it tells them, wherever they are stuck."""
        self._rescue = self._rescue or "wanted"
        while self._talker.is_alive() and not self._rescue_is_over.wait(BEAT_SECONDS):
            pass

    def gather(self, value: Any, name: str = "") -> list[Any]:
        """Every rank's value, through JSON. Unlike a collective, it waits for any time.

        An exchange outside the ranks' common order needs a `name`.
        """
        name = name or str(next(self._exchanges))
        keys = [f"exchange/{name}/{rank}" for rank in range(self.ranks.count)]
        self._store.set(keys[self.ranks.rank], json.dumps(value))
        for pause in itertools.count():
            if self._store.check(keys):
                break
            time.sleep(min(0.002 * pause, BEAT_SECONDS))
        return list(map(json.loads, self._store.multi_get(keys)))

    def blames_a_dead_rank(self, error: BaseException) -> bool:
        """A lost peer is a plain runtime error in gloo, so all ranks must show that they live.

        Where one does not, the verdict that names it usually ends this process meanwhile.
        """
        if self.ranks.count == 1 or not isinstance(error, RuntimeError):
            return False
        if not (self._has_lost_a_peer or self._were_all_alive):
            self._has_lost_a_peer = True  # which shortens the wait for a silent rank
            self._were_all_alive = self._all_beat_again()
            self._has_lost_a_peer = not self._were_all_alive
        return self._has_lost_a_peer

    def _all_beat_again(self) -> bool:
        with suppress(dist.DistError):
            before = self._statuses()
            for _ in range(int(_SECONDS_FOR_A_VERDICT / BEAT_SECONDS)):
                time.sleep(BEAT_SECONDS)
                pairs = zip(before, self._statuses(), strict=True)
                if all(
                    new.beat > old.beat + 1 for old, new in pairs
                ):  # one may have been in flight
                    return True
            return False
        time.sleep(_SECONDS_FOR_A_VERDICT)
        return False

    def _statuses(self) -> list[Status]:
        keys = [f"status/{rank}" for rank in range(self.ranks.count)]
        return [Status(*json.loads(each)) for each in self._store.multi_get(keys)]

    def stop(self) -> None:
        """Before the first rank ends, and the store with it."""
        self._is_over.set()
        self._talker.join()

    def _tell_of(self, error: BaseException) -> None:
        self.blames_a_dead_rank(error)  # if so, the verdict names the cause instead
        failure = ending_of(error)
        if failure is None:
            echo_traceback(error)  # now, as the launcher may soon kill this rank
        own = failure or (1, f"{type(error).__name__}: {first_line(error)}")
        self._status = self._status._replace(failure=own)
        time.sleep(3 * BEAT_SECONDS)  # for the others to hear of it
        if failure is None:
            raise SystemExit(1)

    def _talk(self) -> None:
        judge = Judge(self._settings)
        verdict: Verdict | None = None
        while True:
            # NCCL does not notice a dead rank on the same host.
            is_bereft = self._has_lost_a_peer or any(map(has_ended, self._neighbours))
            own = self._status._replace(
                beat=next(self._beats),
                has_lost_a_peer=is_bereft,
                writes=self._writes,
                rescue=self._rescue,
                **_whereabouts(),
            )
            try:
                self._store.set(f"status/{self.ranks.rank}", json.dumps(own))
                if self.ranks.is_first:
                    verdict = verdict or judge.consider(self._statuses())
                    self._store.set("news", json.dumps([own, verdict, judge.rescue]))
                first, found, rescue = json.loads(self._store.get("news"))
            except dist.DistError:
                self._end(lost(self._first_rank, "can no longer be reached"))
                return
            if Status(*first).beat != self._first_rank.beat:
                self._first_rank, self._unheard_seconds = Status(*first), 0
            if rescue == "begun" and self._rescuer.ident is None:
                self._rescuer.start()
            if rescue == "over":
                self._rescue_is_over.set()
            if found:
                self._end(Verdict(*found))
            if self._is_over.wait(BEAT_SECONDS):
                return

    def _run_rescue(self) -> None:
        try:
            if self.on_rescue:
                self.on_rescue()
        except Exception as error:
            self._rescue = "failed"
            with suppress(OSError):
                echo_error(f"{self._status.name} could not save: {first_line(error)}")
        else:
            self._rescue = "done" if self.on_rescue else "failed"

    def _guard(self) -> None:
        """Apart from `_talk`, which blocks when the network is down."""
        limit = self._settings.silent_seconds
        while not self._is_over.wait(BEAT_SECONDS):
            self._unheard_seconds += BEAT_SECONDS
            if self._unheard_seconds > limit and not self.ranks.is_first:
                self._end(lost(self._first_rank, f"has been silent for {limit:g} s"))

    def _end(self, verdict: Verdict) -> None:
        """The main thread may be inside a collective, so the process ends from here."""
        if self._status.failure or self._is_over.is_set():
            return  # it is ending with a message of its own
        if self.ranks.is_first:
            time.sleep(2 * BEAT_SECONDS)  # for the others to read the verdict
        _exit(verdict)


def _follow(launchers: Sequence[psutil.Process]) -> None:
    while launchers:
        if any(map(has_ended, launchers)):
            return os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(BEAT_SECONDS)


def _exit(verdict: Verdict) -> NoReturn:
    with suppress(OSError):  # the terminal may have gone with the launcher
        report(verdict.message)
    os._exit(verdict.status)


def _meet(ranks: Ranks) -> dist.Store:
    address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    if ranks.count > ranks.per_host and os.environ["LOCAL_RANK"] == "0":
        echo(f"Meeting the other hosts at {address}")
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's cannot end this wait
    try:
        store, *_ = next(dist.rendezvous("env://", timeout=timedelta(minutes=_MEETING_MINUTES)))
    except dist.DistError as error:
        raise UserError(
            f"the {ranks.count} rank(s) did not all meet at {address}: {first_line(error)}. Check "
            "that every host has started, and that the port is open and free."
        ) from None
    signal.signal(signal.SIGINT, on_interrupt)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"ds_train/{attempt}", store)


def _whereabouts() -> dict[str, Any]:
    """Of the main thread."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    places = [f"{each.f_code.co_filename}:{line}" for each, line in traceback.walk_stack(frame)]
    is_waiting = any("torch/distributed/" in each or "deepspeed/comm/" in each for each in places)
    return {"place": places[0], "is_waiting": is_waiting, "collectives": _collectives_begun()}


def _collectives_begun() -> int:
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    with suppress(RuntimeError):  # only gloo and NCCL count them
        return sum(group._get_sequence_number_for_group() for group in groups)
    return 0
