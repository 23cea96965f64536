"""What follows the last step: the summary, the export, and the wait for evaluations."""

import shlex
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from ds_train.checkpoint.format import Checkpoint, checkpoint_path
from ds_train.errors import UserError
from ds_train.family import Family
from ds_train.trainer.callbacks.stops import Requests
from ds_train.trainer.run_folder import BAD_STEPS
from ds_train.trainer.session import Session

_POLL_SECONDS = 0.25


def end_run(session: Session) -> None:
    """Also of one that has been stopped, which neither exports nor waits. Collective."""
    recipe, progress, say = session.recipe, session.progress, session.display.say
    session.tracer.finish()
    session.watch.enter("finishing its last checkpoint")
    session.saver.finish()
    is_finished = progress.step >= session.last_step
    skips = f"; {progress.skipped:,} skipped, named in skipped.jsonl" if progress.skipped else ""
    if is_finished and not progress.updates:
        raise UserError(
            f"none of the {progress.step:,} step(s) changed the weights: they had no usable "
            f"sample, or NaN or Inf. See skipped.jsonl and {BAD_STEPS} in {recipe.run.dir}."
        )
    if is_finished:
        resumed = session.start.checkpoint
        if resumed and resumed.manifest.progress.step == progress.step:
            say("No step was left to train.")
        say(f"Finished at step {progress.step:,}: {progress.samples:,} samples{skips}.")
    if idle := progress.step - progress.updates:
        say(f"{idle:,} step(s) changed no weights: no data, or gradients not finite.")
    if is_finished and recipe.export:
        _export(session)
    if is_finished and recipe.evaluation:
        _wait_for_evaluations(session, recipe.evaluation.wait_minutes)
    if session.evaluation:
        session.evaluation.close()
    session.tidy()
    for line in _what_next(session, is_finished):
        say(line)


def _result(session: Session, wants_best: bool = True) -> Path:
    best = session.progress.best if wants_best else None
    step = best.step if best else session.progress.step
    return checkpoint_path(session.recipe.run.path / "checkpoints", step)


def _what_next(session: Session, is_finished: bool) -> Iterator[str]:
    recipe, path = session.recipe, _result(session)
    if best := session.progress.best:
        yield f"Best checkpoint: {path} (validation {recipe.validation.metric} {best.value:.4f})"
    elif session.progress.step:
        yield f"Last checkpoint: {path}"
    if not is_finished:
        yield "Start the same command again to resume."
        return
    if type(session.family).generate is not Family.generate:
        prompt = [] if session.prompts else ["--prompt", "YOUR PROMPT"]
        yield f"To try it: {shlex.join(['ds-train', 'sample', str(path), *prompt])}"
    if not (recipe.export or (out := recipe.run.path / "exports" / path.name).exists()):
        yield f"To export it: {shlex.join(['ds-train', 'export', str(path), str(out)])}"


def _export(session: Session) -> None:
    session.watch.enter("exporting a checkpoint", is_timed=False)
    if session.ranks.is_first:
        from ds_train.export.command import export_finished_run

        settings = session.recipe.export
        path = _result(session, wants_best=bool(settings and settings.checkpoint == "best"))
        export_finished_run(session.recipe, Checkpoint.open(path), session.display.say)
    session.watch.gather(None)


def _wait_for_evaluations(session: Session, minutes: float) -> None:
    """All ranks go round together, because a request to stop may reach any one of them."""
    evaluation, deadline = session.evaluation, time.monotonic() + 60 * minutes
    session.watch.enter("waiting for evaluations", is_timed=False)
    if evaluation and evaluation.unfinished and minutes:
        session.display.say(
            f"Waiting up to {minutes:g} minutes for {len(evaluation.unfinished):,} evaluation(s)."
        )
    while True:
        is_waiting = bool(evaluation and evaluation.unfinished) and time.monotonic() < deadline
        own = torch.tensor([is_waiting, *session.stops.requests()], dtype=torch.float64)
        goes_on, *requests = session.ranks.sum(own).tolist()
        if reason := Requests(*requests).reason_to_stop():
            session.stops.clear()
            if goes_on:
                session.display.say(f"The wait ends, for {reason}.")
        if reason or not goes_on:
            return
        time.sleep(_POLL_SECONDS)
        if evaluation:
            evaluation.poll()
