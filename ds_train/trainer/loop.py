"""The training loop."""

import torch

from ds_train.data.loader import Step, to_device_meanwhile
from ds_train.trainer.between_steps import preview, validate
from ds_train.trainer.callbacks.meter import StepTotals
from ds_train.trainer.callbacks.stages import WAIT
from ds_train.trainer.ending import end_run
from ds_train.trainer.schedule import rate_factor
from ds_train.trainer.session import Session


def train(session: Session) -> None:
    with session.running():
        with session.display.bar(session.progress.step, session.last_step):
            take_steps(session)
        end_run(session)


def take_steps(session: Session) -> None:
    recipe, progress = session.recipe, session.progress
    if recipe.validation.at_start and progress.step == 0:
        validate(session)
    if progress.step > 0 and session.owes_validation():
        validate(session, is_save_due=True)
    if session.owes_preview:
        preview(session)
    for step in session.steps():
        with session.meter.stage(WAIT):
            totals = StepTotals.of(step, session.stops.requests(), session.ranks)
        if reason := totals.requests.reason_to_stop():
            session.stop(reason)
            break
        factor = rate_factor(recipe.schedule, progress.updates, session.last_step)
        was_applied = take_step(session, step, totals, factor)

        epoch_before = session.feed.epoch(progress)
        with session.state.updates.updating():
            totals.add_to(progress)
            progress.step += 1
            progress.updates += was_applied
            progress.cursors, progress.mandatory_draws = step.cursors, step.mandatory_draws
        session.review(totals, factor, was_applied)

        is_scheduled = session.is_save_due(epoch_before)
        is_save_due = is_scheduled or totals.requests.timed_save > 0
        is_best = session.is_due(recipe.validation.every) and validate(session, is_save_due)
        if is_best or is_save_due:
            session.save(is_timed=is_save_due and not is_scheduled)
        elif session.is_due(recipe.log.every):
            session.log()
        if recipe.sample.prompts and session.is_due(recipe.sample.every):
            preview(session)


def take_step(session: Session, step: Step, totals: StepTotals, rate_factor: float) -> bool:
    """Returns whether the weights were updated, which is the same on every rank."""
    engine, family, ranks = session.engine, session.family, session.ranks
    weights, stage = family.loss_weights(totals.counts), session.meter.stage
    session.watch.enter(f"computing step {session.progress.step + 1:,}")
    session.bad_steps.begin_step()
    session.meter.begin_step(session.progress.step + 1, step, totals, weights)
    for group in engine.basic_optimizer.param_groups:
        group["lr"] = session.recipe.optimizer.peak_lr(group["part"]) * rate_factor
    if not any(totals.counts.values()):
        return False  # nothing to learn from, and AdamW would still move the weights

    # Each term is a mean over the whole step, however its samples were dealt. DeepSpeed averages
    # gradients over ranks, which the rank count undoes.
    scales = {
        term: weights[term] * ranks.count / count if count else 0.0
        for term, count in totals.counts.items()
    }
    for micro_batch in step.micro_batches:
        with stage("encoders"), torch.no_grad():
            inputs = family.prepare(to_device_meanwhile(micro_batch.batch, ranks.device))
        with session.bad_steps.tracing(micro_batch):
            with stage("forward"):
                losses = family.losses(engine, inputs)
                loss = sum(scales[term] * total for term, total in losses.sums.items())
                loss = session.bad_steps.watched(loss, losses, micro_batch)
            with stage("backward"):
                engine.backward(loss, scale_wrt_gas=False)
        session.meter.add(losses, micro_batch.sources)

    with stage("optimizer"):
        engine.step()
    if not engine.was_step_applied():
        return False  # the loss or the gradients were not finite
    with stage("ema"):
        session.state.update_ema()
    return True
