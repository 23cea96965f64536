"""A run stops when it is asked to, and ends when a rank is dead or stuck."""

import re
import signal
import time

import pytest

from ds_train.distributed.heartbeats import BEAT_SECONDS, Judge, Status
from ds_train.recipe.schema import RunSection
from tests import faults
from tests.faults import train_with
from tests.helpers import assert_same_state, train

pytestmark = pytest.mark.timeout(200)


def test_each_request_finishes_the_step_saves_and_resumes_exactly(tmp_path, baseline, small):
    requests = [
        (faults.signal_at, 0, 3, signal.SIGTERM),
        (faults.signal_at, 0, 5, signal.SIGHUP),
        (faults.signal_at, 0, 7, signal.SIGINT),
        (faults.stop_file_at, 11),
    ]
    for fault, step in zip(requests, (3, 5, 7, 11), strict=True):
        status, run = train_with(fault, tmp_path, *small, "data.workers=1", ranks=1)
        assert (status, run.checkpoint.manifest.progress.step) == (0, step), run.output
        cause = "Found the file STOP" if step == 11 else f"Received {fault[-1].name}"
        assert f"{cause}: saving step {step} and stopping." in run.output
        assert "Start the same command again" in run.output and "Traceback" not in run.output
    assert "Reached run.max_minutes" in train(tmp_path, *small, "run.max_minutes=1e-6").output
    assert_same_state(run := train(tmp_path, *small), baseline)
    assert list(run.curve()) == list(baseline.curve())


def test_a_signal_to_one_rank_stops_them_all(tmp_path, small):
    fault = (faults.signal_at, 1, 4, signal.SIGUSR1)
    status, run = train_with(fault, tmp_path, *small, "log.every=100")
    assert (status, run.checkpoint.manifest.progress.step) == (0, 4), run.output
    assert list(run.curve("step")) == [4]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            (faults.signal_at, 1, 3, signal.SIGKILL),
            r"rank 1 on \S+ has been silent for 3 s. It was",
        ),
        ((faults.freeze_at, 0, 3), r"rank 0 on \S+ has been silent for 4 s. It was"),
        (
            (faults.hang_at, 1, 3),
            r"rank 1 on \S+: stuck for 0.15 minutes while computing step 3, at",
        ),
    ],
)
def test_a_dead_or_stuck_rank_is_named(tmp_path, small, fault, message):
    started = time.monotonic()
    status, run = train_with(
        fault, tmp_path, *small, "run={silent_seconds: 4, stuck_minutes: 0.15}"
    )
    assert status and re.search(f"error: {message}", run.output), run.output
    if fault[0] is faults.hang_at:  # all ranks live, so they save
        assert run.checkpoint.manifest.progress.step == 2
    assert "Traceback" not in run.output and time.monotonic() - started < 60


def test_a_death_that_no_collective_notices_is_named_at_once(tmp_path, small):
    _, run = train_with((faults.kill_while_indexing, 1), tmp_path, *small)
    assert re.search(r"rank 1 on \S+ has been silent for 3 s. It was indexing", run.output)


def test_a_defect_on_one_rank_keeps_its_traceback_and_the_checkpoint_under_way(tmp_path, small):
    status, run = train_with((faults.defect_at, 1, 3), tmp_path, *small, "checkpoint.every=2")
    assert status == 1 and run.output.count("Traceback") == 1
    assert re.search(r"error: rank 1 on \S+, while .* step 3: KeyError: 'no such key'", run.output)
    assert run.checkpoint.manifest.progress.step == 2


def test_a_job_that_was_taken_for_dead_writes_no_more(tmp_path, small):
    status, run = train_with((faults.second_job_at, 3), tmp_path, *small, ranks=1)
    assert status == 2 and "taken over" in run.output and list(run.curve("step")) == [1, 2]
    assert run.checkpoint is None


def test_a_phase_that_is_not_timed_is_never_stuck():
    judge = Judge(RunSection(dir="a", stuck_minutes=1))
    for beat in range(int(3 * 60 / BEAT_SECONDS)):
        statuses = [Status("a", beat, 1, "indexing"), Status("b", beat, 2, "building", True)]
        assert judge.consider(statuses) is None and not judge.rescue


def test_the_rank_that_is_behind_and_not_waiting_is_the_stuck_one():
    judge = Judge(RunSection(dir="a", stuck_minutes=1))
    ranks = [("a", 8, True), ("b", 7, True), ("c", 7, False)]
    verdicts = [
        judge.consider([Status(n, beat, marks, "busy", True, "", w) for n, marks, w in ranks])
        for beat in range(int(60 / BEAT_SECONDS))
    ]
    assert not any(verdicts) and judge.rescue == "begun"
    verdict = judge.consider([Status(name, rescue="done") for name, *_ in ranks])
    assert verdict.message.startswith("c: stuck for 1 minutes")


def test_under_nccl_the_rank_that_has_begun_the_fewest_collectives_is_named():
    """The others wait in a read from their GPU, which no frame shows to be a collective."""
    judge, begun = Judge(RunSection(dir="a", stuck_minutes=1)), {"ahead": 9, "stuck": 8, "too": 9}
    for beat in range(int(2 * 60 / BEAT_SECONDS) + 1):
        verdict = judge.consider(
            [Status(n, beat, 5, "busy", True, collectives=begun[n]) for n in begun]
        )
    assert verdict.message.startswith("stuck: stuck for 1 minutes")


def test_a_ranks_own_error_is_not_taken_for_a_lost_peer_whatever_it_says(tmp_path, small):
    error = RuntimeError("Connection reset by peer")
    status, run = train_with((faults.error_in, 1, 3, "forward", error), tmp_path, *small)
    assert status == 1 and run.output.count("Traceback") == 1, run.output
    assert run.checkpoint.manifest.progress.step == 2
