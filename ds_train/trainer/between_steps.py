"""Runs the model between steps, to validate it and to preview what it generates. Collective."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from ds_train.checkpoint.format import Best
from ds_train.trainer.session import Session


def validate(session: Session, is_save_due: bool = False) -> bool:
    """Returns whether these weights are the best so far."""
    if (validator := session.validator) is None:
        return False
    step, metric = session.progress.step, session.recipe.validation.metric
    session.watch.enter(f"validating step {step:,}")
    with _evaluating(session, "validation", validator.uses_ema):
        line, skipped = validator.measure(session.engine, session.choice.micro_batch_tokens)
        questions = [prompt for prompt, _ in validator.examples]
        answers = session.family.generate(session.engine, questions) if questions else []
        figures, generated = validator.assess(session.engine)
    if session.folder:
        session.folder.log_validation(step, line | figures, skipped)
        for source, shown in generated.items():
            session.folder.add_generated(step, source, shown)
        if answers:
            session.folder.add_answers(step, validator.examples, answers)

    value = line.get(metric, math.nan)
    result = Best(step=step, value=value, basis=validator.basis, is_extra=not is_save_due)
    # Or tidying up after that checkpoint could remove the best before the next is there.
    session.saver.finish()
    is_best = step > 0 and session.retention.consider(result)
    session.validated_step = step
    skips = f", {len(skipped):,} skipped" if skipped else ""
    session.display.say(
        f"Validation at step {step:,}: {metric} {value:.4f} on {line['samples']:,} samples"
        f"{skips}{', the best checkpoint so far' if is_best else ''}"
    )
    return is_best


def preview(session: Session) -> None:
    """Every rank generates the same, because ZeRO-3 needs them all in each forward pass."""
    session.watch.enter(f"sampling at step {session.progress.step:,}")
    with _evaluating(session, "preview", ema=True):
        outputs = session.family.generate(session.engine, session.prompts)
    if session.folder:
        path = session.folder.add_preview(session.progress.step, session.prompts, outputs)
        session.display.say(f"{'Drew' if path.suffix == '.png' else 'Wrote'} {path}")


@contextmanager
def _evaluating(session: Session, name: str, ema: bool) -> Iterator[None]:
    weights = session.state.ema_weights() if ema else nullcontext()
    with session.meter.paused(name), weights, torch.no_grad():
        session.engine.eval()
        yield
        session.engine.train()
