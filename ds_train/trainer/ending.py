"""What follows the last step: the summary, the export, and the wait for evaluations."""

import time

import torch

from ds_train.trainer.callbacks.stops import Requests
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
    if is_finished:
        say(f"Finished at step {progress.step:,}: {progress.samples:,} samples{skips}.")
    else:
        say("Start the same command again to resume.")
    if idle := progress.step - progress.updates:
        say(f"{idle:,} step(s) changed no weights: no data, or gradients not finite.")
    if is_finished and recipe.export:
        _export(session)
    if is_finished and recipe.evaluation:
        _wait_for_evaluations(session, recipe.evaluation.wait_minutes)
    if session.evaluation:
        session.evaluation.close()
        session.tidy()


def _export(session: Session) -> None:
    session.watch.enter("exporting a checkpoint", is_timed=False)
    if session.ranks.is_first:
        from ds_train.export.command import export_finished_run

        export_finished_run(session.recipe, session.display.say)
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
