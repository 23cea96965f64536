"""The training loop."""

import torch

from ds_train.data.loader import Step, to_device
from ds_train.engine.meter import StepTotals
from ds_train.engine.schedule import rate_factor
from ds_train.engine.session import Session


def train(session: Session) -> None:
    recipe, progress, display = session.recipe, session.progress, session.display
    if recipe.validation.at_start and progress.step == 0:
        session.validate()
    with display.bar(progress.step, session.last_step):
        for step in session.steps():
            totals = StepTotals.of(step, session.ranks)
            factor = rate_factor(recipe.schedule, progress.updates, session.last_step)
            was_applied = take_step(session, step, totals, factor)

            totals.add_to(progress)
            progress.step += 1
            progress.updates += was_applied
            progress.cursors, progress.mandatory_draws = step.cursors, step.mandatory_draws
            display.advance(progress.step)

            is_best = session.is_due(recipe.validation.every) and session.validate()
            # A checkpoint's step is always logged first, as a resumed run will not repeat it.
            saves = is_best or session.is_due(recipe.checkpoint.every)
            if saves or session.is_due(recipe.log.every):
                session.log(factor, was_applied)
            if saves:
                session.save()
            if recipe.sample.prompts and session.is_due(recipe.sample.every):
                session.preview()
    session.close()


def take_step(session: Session, step: Step, totals: StepTotals, rate_factor: float) -> bool:
    """Returns whether the weights were updated, which is the same on every rank."""
    engine, family, ranks = session.engine, session.family, session.ranks
    weights = family.loss_weights(totals.counts)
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
        with torch.no_grad():
            inputs = family.prepare(to_device(micro_batch.batch, ranks.device))
        losses = family.losses(engine, inputs)
        loss = sum(scales[term] * total for term, total in losses.sums.items())
        engine.backward(loss, scale_wrt_gas=False)
        session.meter.add(losses, micro_batch.sources)

    engine.step()
    if not engine.was_step_applied():
        return False  # the gradients were not finite
    session.state.update_ema()
    return True
