"""The training loop."""

import torch

from ds_train.data.loader import Step, to_device
from ds_train.engine.meter import StepTotals
from ds_train.engine.schedule import rate_factor
from ds_train.engine.session import Session


def train(session: Session) -> None:
    recipe, progress, display = session.recipe, session.progress, session.display
    with display.bar(progress.step, session.last_step):
        for step in session.steps():
            factor = rate_factor(recipe.schedule, progress.updates, session.last_step)
            take_step(session, step, factor)
            display.advance(progress.step)

            # A checkpoint's step is always logged first, as a resumed run will not repeat it.
            saves = session.is_due(recipe.checkpoint.every)
            if saves or session.is_due(recipe.log.every):
                session.log(factor)
            if saves:
                session.save()
            if recipe.sample.prompts and session.is_due(recipe.sample.every):
                session.preview()
    session.close()


def take_step(session: Session, step: Step, rate_factor: float) -> None:
    engine, family, ranks = session.engine, session.family, session.ranks
    progress = session.progress

    # Each term is a mean over the whole step, however its samples were dealt. DeepSpeed averages
    # gradients over ranks, which the rank count undoes.
    totals = StepTotals.of(step, ranks)
    weights = family.loss_weights(totals.counts)
    scales = {
        term: weights[term] * ranks.count / count if count else 0.0
        for term, count in totals.counts.items()
    }
    session.meter.begin_step(progress.step + 1, step, totals, weights)

    for micro_batch in step.micro_batches:
        with torch.no_grad():
            inputs = family.prepare(to_device(micro_batch.batch, ranks.device))
        losses = family.losses(engine, inputs)
        loss = sum(scales[term] * total for term, total in losses.sums.items())
        engine.backward(loss, scale_wrt_gas=False)
        session.meter.add(losses)

    for group in engine.basic_optimizer.param_groups:
        group["lr"] = session.recipe.optimizer.peak_lr(group["part"]) * rate_factor
    engine.step()
    if engine.was_step_applied():  # DeepSpeed passes over a step whose gradients are not finite
        session.state.update_ema()
        progress.updates += 1

    progress.step += 1
    progress.samples += totals.samples
    progress.tokens += totals.tokens
    progress.skipped += totals.skipped
    progress.cursors = step.cursors
