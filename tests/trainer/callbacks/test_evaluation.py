"""Evaluation jobs, and the results that they leave."""

import json
import os
import signal
import subprocess
import time
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ds_train.checkpoint.format import Best, Progress, checkpoint_path, oldest_first
from ds_train.commands.train.preflight import preflight
from ds_train.errors import UserError
from ds_train.families import load_recipe
from ds_train.recipe.schema import CheckpointSection
from ds_train.trainer.callbacks.checkpointing import Retention
from ds_train.trainer.callbacks.eval_results import ResultFiles, read_results
from ds_train.trainer.callbacks.evaluation import EvaluationQueue
from ds_train.trainer.lease import Lease
from ds_train.trainer.run_folder import RunFolder
from tests import faults
from tests.helpers import ROOT, read_lines, train

pytestmark = pytest.mark.timeout(200)

# Step 2 is slow, and ends last. Step 4 fails.
SCORE = """
echo "rank=$RANK port=$MASTER_PORT job=$SLURM_JOB_ID word=$5"
[ "$2" = 4 ] && exit 3
if [ "$2" = 2 ]; then
  timeout 100 sh -c 'until [ -e "$0/eval_results/step_6.json" ]; do sleep 0.1; done' "$4"
  sleep 3
fi
[ -e "$1/manifest.json" ] && echo '{"global_step": '$2', "results": {"score": 0.'$2'}}' > "$3"
"""
HELD = 'echo $$ >> "$0/pids"; for _ in $(seq 2000); do [ -e "$0/go" ] && exit; sleep 0.05; done'


def command(*words):
    return f"evaluation.command={json.dumps([str(word) for word in words])}"


def write(folder, name, content):
    folder.mkdir(exist_ok=True)
    (folder / name).write_bytes(
        content if isinstance(content, bytes) else json.dumps(content).encode()
    )
    return folder / name


def start(path, step, *overrides):
    """The first rank's part in a start of the run from that step."""
    recipe = load_recipe("lumina/tiny", [f"run.dir={path}", *overrides])
    (checkpoint := checkpoint_path(path / "checkpoints", step)).mkdir(parents=True, exist_ok=True)
    progress = Progress(cursors=(), step=step)
    begun = SimpleNamespace(checkpoint=checkpoint, progress=progress, recipe={}, owes_validation=0)
    folder = RunFolder(recipe, begun, Lease(path), None)
    queue = EvaluationQueue(recipe.evaluation, folder, step, recipe.train.steps)
    queue.poll()
    return queue


def poll_until(evaluation, condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
        evaluation.poll(at_once=True)


def test_each_checkpoint_is_evaluated_and_kept_until_then(tmp_path, small, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    path, word = tmp_path / "my run", "$(touch owned); ${HOME}"
    settings = [*small, "train.steps=6", "checkpoint={every: 2, keep: 1}"]
    settings += [
        command("sh", "-c", SCORE, "-", "{checkpoint}", "{step}", "{results}", "{run}", word)
    ]
    run = train(path, *settings, ranks=2)
    expected = [{"step": 2, "lmms_eval/score": 0.2}, {"step": 6, "lmms_eval/score": 0.6}]
    assert sorted(read_lines(path / "evaluation.jsonl"), key=str) == expected
    assert "evaluation of step 4 ended with status 3" in run.output
    assert (path / "eval_results/step_2.log").read_text() == f"rank= port= job= word={word}\n"
    assert [each.name for each in oldest_first(path / "checkpoints")] == ["step-00000006"]
    board = EventAccumulator(str(path / "tensorboard")).Reload()
    points = {event.step: event.value for event in board.Scalars("lmms_eval/score")}
    assert points == pytest.approx({2: 0.2, 6: 0.6})


def test_a_signal_to_any_rank_ends_the_wait_and_not_the_command(tmp_path, small):
    settings = [*small, "train.steps=1", command("sh", "-c", HELD, "{run}")]
    status, run = faults.train_with((faults.signal_at, 1, 1, signal.SIGTERM), tmp_path, *settings)
    try:
        assert status == 0 and "Received SIGTERM: no longer waiting" in run.output, run.output
        assert "step(s) 1 has not ended" in run.output
        evaluation = start(tmp_path, 1, settings[-1])
        assert evaluation.unfinished == [1]
    finally:
        (tmp_path / "go").touch()
    poll_until(evaluation, lambda: not evaluation.unfinished)
    assert len((tmp_path / "pids").read_text().split()) == 1, "the next start took it over"


def test_commands_wait_their_turn_and_a_killed_one_runs_again(tmp_path, logged):
    settings, pids = [command("sh", "-c", HELD, "{run}"), "evaluation.at_once=1"], tmp_path / "pids"
    first = start(tmp_path, 1, *settings)
    try:
        first.add(2)
        poll_until(first, lambda: pids.exists() and pids.read_text())
        assert first.unfinished == [1, 2] and len(logged) == 1
        os.kill(int(pids.read_text()), signal.SIGTERM)
        poll_until(first, lambda: first.unfinished == [2])
        assert "step 1 ended with a signal" in logged[1]
        logged.clear()
        second = start(tmp_path, 2, *settings)
        assert second.unfinished == [2, 1] and not logged
    finally:
        (tmp_path / "go").touch()
    poll_until(second, lambda: not second.unfinished)
    assert len(pids.read_text().split()) == 3
    assert "step 1 has ended, with no results so far" in logged[-1]


def test_a_command_that_cannot_start_is_reported_and_tried_at_the_next_start(tmp_path, logged):
    evaluation = start(tmp_path, 3, command(tmp_path / "gone"))
    assert not evaluation.unfinished and "step 3 cannot start" in logged[0]
    start(tmp_path, 3, command("true"))
    assert "Evaluating step 3" in logged[-1]


def test_results_are_logged_once_across_starts_and_dropped_with_their_steps(tmp_path):
    results, log = tmp_path / "eval_results", tmp_path / "evaluation.jsonl"
    evaluation = start(tmp_path, 20, command("true"))
    for name, step, figures in [
        ("step_20.json", 20, {"a": 2}),
        ("step_10_a.json", 10, {"a": 1}),
        ("step_10.json", 10, {"a": 1, "b": 3}),  # as merged from each task's file
    ]:
        write(results, name, {"global_step": step, "results": figures})
        evaluation.poll(at_once=True)
    lines = [{"step": 20, "lmms_eval/a": 2}, {"step": 10, "lmms_eval/a": 1}]
    lines += [{"step": 10, "lmms_eval/b": 3}]
    assert read_lines(log) == lines
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("lmms_eval/a")][-2:] == [10, 20]
    start(tmp_path, 20, command("true"))
    assert read_lines(log) == lines
    start(tmp_path, 10, command("true"))
    assert read_lines(log) == lines[1:]
    assert [path.name for path in results.glob("superseded-*/*")] == ["step_20.json"]


def test_a_half_written_file_is_awaited_and_a_broken_one_is_named_once(tmp_path, logged):
    whole = b'{"global_step": 5, "results": {"a": 0.5}}'
    files = ResultFiles(tmp_path)
    write(tmp_path, "step_5.json", whole[:20])
    write(tmp_path, "step_6.json", whole)
    (tmp_path / "step_7.json").mkdir()
    assert files.read() == {} and not logged
    write(tmp_path, "step_5.json", whole)
    assert files.read(is_final=True) == files.read(is_final=True) == {5: {"a": 0.5}}
    assert len(logged) == 2 and "step_6.json: its global_step is 5, and not 6" in "".join(logged)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            b'\xef\xbb\xbf{"global_step": "5",\r\n"results": {"a": 1, "b": "0.5"}}',
            {"a": 1, "b": 0.5},
        ),
        (b'{"results": {"a": 1, "b": NaN, "c": "N/A", "d": true, "e": [1], "f": null}}', {"a": 1}),
        (
            {"results": {"t": {"alias": "7", "acc,none": 1, "em,strict": 2, "em,loose": 3}}},
            {"t_acc": 1, "t_em_strict": 2, "t_em_loose": 3},
        ),
        ({"results": {"a": 10**400}}, "no number"),
        ({"a": 1}, "results: Field required"),
        ([], "should be an object"),
        (b"[" * 100_000, "Invalid JSON"),
        (b"\xff\xfe{\0", "not UTF-8"),
    ],
    ids=range(8),
)
def test_result_files(tmp_path, content, expected):
    path = write(tmp_path, "step_5.json", content)
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            read_results(path, 5)
    else:
        assert read_results(path, 5) == expected


def test_a_beaten_best_goes_once_its_evaluation_has_ended(tmp_path):
    progress = Progress(cursors=())
    retention = Retention(tmp_path, CheckpointSection(keep=2), progress)
    for step, is_extra in [(1, False), (2, True), (3, True), (4, False)]:
        progress.best = Best(step=step, value=-step, basis="", is_extra=is_extra)
        retention.note_best(progress.best)
        checkpoint_path(tmp_path, step).mkdir()
        retention.tidy(steps_in_use=[2])
    assert [path.name[-1] for path in oldest_first(tmp_path)] == ["1", "2", "4"]
    retention.tidy(steps_in_use=[])
    assert [path.name[-1] for path in oldest_first(tmp_path)] == ["1", "4"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("[no-such-program]", "neither on the PATH"),
        ("['python score.py']", "each word as an item"),
        (f"[{ROOT / 'README.md'}]", "make it executable"),
        ("[sh, {chekpoint}]", "Did you mean 'checkpoint'"),
    ],
)
def test_a_command_is_checked_before_the_run(words, message):
    with pytest.raises(UserError, match=message):
        preflight("lumina/tiny", [f"evaluation.command={words}"])


def test_placeholders_need_no_quotes_and_are_filled_once():
    recipe, _ = preflight("lumina/tiny", ["evaluation.command=[sh, {run}, '-n={step}', '${step}']"])
    assert recipe.evaluation.filled(run="{step}", step=3) == ["sh", "{step}", "-n=3", "${step}"]


def test_the_slurm_example_hands_over_what_lmms_eval_wrote(tmp_path):
    """Both programs are stand-ins: this covers the script alone."""
    scores = '{"results": {"mmstar": {"average,none": 0.35}}}'
    stand_ins = {
        "ds-train": 'mkdir "$3"',
        "python": f'mkdir -p "$6/m" && echo \'{scores}\' > "$6/m/1_results.json"',
    }
    for name, line in stand_ins.items():
        write(tmp_path, name, f"#!/bin/sh\n{line}\n".encode()).chmod(0o755)
    results, environment = tmp_path / "step_5.json", {"PATH": f"{tmp_path}:{os.defpath}"}
    arguments = [ROOT / "launch/lmms_eval.sh", "checkpoint", results, "mmstar"]
    subprocess.run(arguments, env=environment, check=True, timeout=30)
    assert read_results(results, 5) == {"mmstar_average": 0.35}


def test_an_interval_evaluates_its_own_steps_and_the_last(tmp_path, small):
    settings = [*small, "train.steps=5", "checkpoint.every=3", "evaluation.every=2"]
    train(tmp_path, *settings, command("sh", "-c", 'echo "$1" >> "$0/steps"', "{run}", "{step}"))
    assert sorted((tmp_path / "steps").read_text().split()) == ["2", "4", "5"]
