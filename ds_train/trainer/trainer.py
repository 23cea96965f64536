"""The training loop."""

import logging
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from ds_train.checkpoint.format import step_of
from ds_train.data.loader import Step
from ds_train.data.samples import Use, generator_for
from ds_train.distributed.devices import DTYPES
from ds_train.distributed.expert_load import ExpertLoad
from ds_train.distributed.internals import Engine
from ds_train.distributed.layout.tuner import Tuner
from ds_train.distributed.state import ShardedState
from ds_train.distributed.watchdog import Watchdog
from ds_train.errors import UserError
from ds_train.nn.execution.transfer import to_device_overlapped
from ds_train.nn.lora_dropout import LoraDropout
from ds_train.trainer.callback import Callback
from ds_train.trainer.checkpointer import Checkpointer
from ds_train.trainer.run import Run
from ds_train.trainer.run_folder import BAD_STEPS, RunFolder
from ds_train.trainer.step import (
    MicroBatchResult,
    Request,
    StepResult,
    StepTotals,
    detecting_anomalies,
    lr_factor,
    sum_with_requests,
    weighted,
)
from ds_train.trainer.summary import describe_next_steps, describe_result, log_lines
from ds_train.trainer.timing import WAIT, StageClock

logger = logging.getLogger(__name__)


@dataclass
class Trainer:
    """Runs steps, and saves checkpoints when asked. All periodic work is in its callbacks."""

    run: Run
    watchdog: Watchdog
    tuner: Tuner
    batches: Iterator[Step]
    """This rank's share of each step that remains."""
    engine: Engine
    state: ShardedState
    checkpointer: Checkpointer
    folder: RunFolder | None
    """On the first rank."""

    def __post_init__(self) -> None:
        self.recipe, self.family = self.run.recipe, self.run.family
        self.ranks, self.progress = self.watchdog.ranks, self.run.start.progress
        self.steps_to_run = range(self.progress.step + 1, self.run.last_step + 1)
        self.clock = StageClock(self.ranks.device)
        rate = self.recipe.lora.dropout if self.recipe.lora else 0.0
        self._dropout = LoraDropout(self.engine.module, rate, DTYPES[self.run.precision])
        bias_lr = self.recipe.optimizer.router_bias_lr
        self.expert_load = ExpertLoad(self.engine.module, self.ranks, bias_lr)
        self.callbacks: list[Callback] = []
        self.cleanups = ExitStack()
        """Unwound when `fit` ends, however it ends."""
        self.requests: list[Request] = []
        self.stop_reason: str | None = None
        """Once all ranks have one, the run saves and stops before its next step."""
        self.checkpoints_in_use: Collection[int] = ()
        """Steps whose checkpoints a callback still needs."""

    def fit(self, callbacks: Sequence[type[Callback]]) -> None:
        """A failure saves the last step that was taken."""
        with self.cleanups:
            self.cleanups.callback(self.checkpointer.writer.drop_staged_base)
            self.callbacks = [callback(self) for callback in callbacks]
            self.watchdog.on_rescue = self._rescue
            try:
                with self.tuner.advising():
                    self._train()
                    self._finish()
            except Exception as error:
                if not self.watchdog.blames_a_dead_rank(error):
                    self.checkpointer.after_failure()
                raise
            self._close()

    def _train(self) -> None:
        for callback in self.callbacks:
            callback.on_start()
        self.clock.restart()
        for number in self.steps_to_run:
            for callback in self.callbacks:
                callback.before_step()
            self.watchdog.enter(f"loading the data of step {number:,}")
            with self.clock.waiting_for_data():
                step = next(self.batches)
            self.watchdog.enter(f"waiting for the other ranks' data of step {number:,}")
            with self.clock.stage(WAIT):
                totals = StepTotals.of(step, self._own_requests(), self.ranks)
            self._accept(totals.requests)
            if self.stop_reason:
                logger.info(f"{self.stop_reason}: saving step {number - 1:,} and stopping.")
                self._save_and_wait()
                break

            self.watchdog.enter(f"computing step {number:,}")
            result = self.train_step(step, totals)
            with self.state.updates.updating():
                result.add_to(self.progress)
            if self.folder and number == self.steps_to_run[0]:
                self.folder.record_settings()
            self.wait_for_checkpoint(timeout=0)
            for callback in self.callbacks:
                callback.after_step(result)

    def train_step(self, step: Step, totals: StepTotals) -> StepResult:
        """One optimizer step, with gradient accumulation over this rank's micro-batches."""
        engine, family, recipe, stage = self.engine, self.family, self.recipe, self.clock.stage
        factor = lr_factor(recipe.schedule, self.progress.updates, self.run.last_step)
        for group in engine.basic_optimizer.param_groups:
            group["lr"] = recipe.optimizer.peak_lr(group["part"]) * factor
        if not any(totals.counts.values()):  # AdamW would still move the weights
            return StepResult(step, totals, [], factor, was_applied=False)

        # Each term is a mean over the whole step, however its samples were bin-packed. DeepSpeed
        # averages gradients over ranks, which the rank count undoes.
        weights, results = family.loss_weights(totals.counts), []
        scales = {
            term: (weights[term] or 0) * self.ranks.count / count if count else 0.0
            for term, count in totals.counts.items()
        }
        for micro_batch in step.micro_batches:
            with stage("encoders"), torch.no_grad():
                inputs = family.prepare(to_device_overlapped(micro_batch.batch, self.ranks.device))
            generators = [generator_for(Use.LORA_DROPOUT, each) for each in micro_batch.entropies]
            with (
                self._dropout.applied(generators, micro_batch.samples_of_rows, self.ranks.device),
                detecting_anomalies(micro_batch, recipe.train.detect_anomaly),
            ):
                with stage("forward"):
                    losses = weighted(family.losses(engine, inputs), micro_batch, recipe.data)
                    loss: Any = sum(scales[term] * total for term, total in losses.sums.items())
                    results.append(MicroBatchResult.of(micro_batch, loss, losses))
                    # An infinite loss may have finite gradients, which DeepSpeed would apply.
                    loss = loss * torch.where(loss.isfinite(), 1.0, math.nan)
                with stage("backward"):
                    engine.backward(loss, scale_wrt_gas=False)

        with stage("optimizer"):
            self.expert_load.after_backward()
            engine.step()
        if was_applied := engine.was_step_applied():  # not after NaN or Inf
            self.expert_load.balance()
            with stage("ema"):
                self.state.update_ema()
        return StepResult(step, totals, results, factor, was_applied)

    def _finish(self) -> None:
        for callback in self.callbacks:
            callback.after_last_step()
        self.watchdog.enter("finishing its last checkpoint")
        self.wait_for_checkpoint()
        if self.is_finished and not self.progress.updates:
            raise UserError(
                f"none of the {self.progress.step:,} step(s) changed the weights: they had no "
                f"usable sample, or NaN or Inf. See skipped.jsonl and {BAD_STEPS} in "
                f"{self.recipe.run.dir}."
            )
        log_lines(describe_result(self.progress, self.is_finished, bool(self.steps_to_run)))
        for callback in self.callbacks:
            callback.on_end()
        log_lines(describe_next_steps(self.family, self.progress, self.is_finished))

    def _close(self) -> None:
        self.watchdog.enter("closing its logs", is_timed=False)  # which may be uploading
        if self.folder:
            self.folder.close()
        self.watchdog.gather(None)
        self.ranks.barrier()
        self.watchdog.stop()
        self.ranks.disconnect()

    # For callbacks. All but the first two are collective.

    @property
    def is_finished(self) -> bool:
        return self.progress.step >= self.run.last_step

    def is_due(self, every: int) -> bool:
        """At each multiple of `every`, and at the last step. With 0, only then."""
        step = self.progress.step
        return step == self.run.last_step or (every > 0 and step % every == 0)

    @contextmanager
    def evaluating(self, name: str, ema: bool) -> Iterator[None]:
        """The model runs without gradients, and the time is left out of the throughput."""
        weights = self.state.ema_weights() if ema else nullcontext()
        with self.clock.paused(name), weights, torch.no_grad():
            self.engine.eval()
            yield
            self.engine.train()

    def save_checkpoint(self) -> None:
        """Of the current step. It may still be being written when this returns."""
        self.watchdog.enter(f"saving step {self.progress.step:,}")
        for callback in self.callbacks:
            callback.before_checkpoint()
        with self.clock.paused("checkpoint"):
            self.wait_for_checkpoint()
            is_in_background = self.checkpointer.save(self._manifest_fields())
            if not is_in_background:
                self.wait_for_checkpoint()

    def wait_for_checkpoint(self, timeout: float | None = None) -> None:
        if path := self.checkpointer.writer.finish(timeout):
            logger.info(f"Saved {path}")
            for callback in self.callbacks:
                callback.after_checkpoint(step_of(path))

    def abort(self, problem: str) -> NoReturn:
        """Ends a run that is going wrong while its weights are sound, and so saves it first."""
        self._save_and_wait()
        raise UserError(problem)

    def goes_on_waiting(self, is_waiting: bool) -> bool:
        """Outside the steps: whether any rank is waiting. It also takes up requests to stop."""
        (waiting,), requests = sum_with_requests([is_waiting], self._own_requests(), self.ranks)
        self._accept(requests)
        return bool(waiting)

    def _own_requests(self) -> set[Request]:
        return {request for callback in self.callbacks for request in callback.requests()}

    def _accept(self, requests: list[Request]) -> None:
        self.requests = requests
        self.stop_reason = next((each.value for each in requests if each.value), self.stop_reason)

    def _manifest_fields(self) -> dict[str, Any]:
        return {k: v for callback in self.callbacks for k, v in callback.manifest_fields().items()}

    def _save_and_wait(self) -> None:
        if self.checkpointer.saved_step < self.progress.step:
            self.save_checkpoint()
        self.wait_for_checkpoint()
        self.ranks.barrier()  # no rank ends the job before the first has shown the checkpoint

    def _rescue(self) -> None:
        """In a thread, while the main one has failed or is stuck."""
        has_saved = self.checkpointer.rescue(self._manifest_fields)
        for callback in self.callbacks:
            callback.after_rescue(has_saved)
        if has_saved:
            logger.info(f"Saved {self.checkpointer.path}")
