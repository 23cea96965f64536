"""Sets a run up, and does its periodic work: logs and checkpoints."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ds_train.checkpoint.format import oldest_first
from ds_train.checkpoint.weights import stored_parameters
from ds_train.data.loader import Step
from ds_train.data.samples import Skipped
from ds_train.distributed import devices
from ds_train.distributed.build import build_engine
from ds_train.distributed.layout.hardware import GIB
from ds_train.distributed.layout.tuner import Tuner
from ds_train.distributed.layout.workload import Workload
from ds_train.distributed.ranks import check_traced_ranks
from ds_train.distributed.state import ShardedState
from ds_train.distributed.watch import Watch, is_lost_connection
from ds_train.errors import UserError
from ds_train.families import load_family
from ds_train.family import Family
from ds_train.nn.attention.backend import check_attention, choose_kernels
from ds_train.nn.encoders.encoder_cache import EncoderCache
from ds_train.prompts import preview_prompts
from ds_train.recipe.schema import Recipe
from ds_train.recipe.train_schema import Precision
from ds_train.recipe.zero import ZeroConfig
from ds_train.trainer.bad_steps import BadSteps
from ds_train.trainer.callbacks.by_source import SourceLosses
from ds_train.trainer.callbacks.checkpointing import Checkpointer
from ds_train.trainer.callbacks.evaluation import Evaluation
from ds_train.trainer.callbacks.meter import Meter, StepTotals
from ds_train.trainer.callbacks.progress import Display
from ds_train.trainer.callbacks.retention import Retention
from ds_train.trainer.callbacks.stops import Stops
from ds_train.trainer.callbacks.tracing import Tracer
from ds_train.trainer.callbacks.validation import Validator, check_metric
from ds_train.trainer.damage import latest_whole, saved_files
from ds_train.trainer.disk import DiskNeed
from ds_train.trainer.feed import Feed
from ds_train.trainer.run_folder import BAD_STEPS, RunFolder, check_run_folder, claim_run_folder
from ds_train.trainer.start import Start, resolve_alike
from ds_train.trainer.summary import describe_choice, describe_training


class Session:
    def __init__(
        self, recipe: Recipe, zero: ZeroConfig, watch: Watch, given_recipe: Path | None = None
    ) -> None:
        self.recipe, self.watch = recipe, watch
        self.ranks = ranks = watch.ranks
        self.display = Display(ranks.is_first)
        self.stops = Stops(recipe, ranks.is_first)
        checkpoints, say = recipe.run.path / "checkpoints", self.display.say
        precision = zero.precision(devices.default_precision(ranks.device))
        zero.for_deepspeed(precision, ranks.count, ranks.per_host)  # for its refusals
        check_attention(recipe.train.attention, ranks.device, devices.DTYPES[precision])
        check_run_folder(recipe.run.path)
        check_traced_ranks(recipe, ranks.count)

        # A new run's folder is made only once its model and its prompts have been accepted.
        watch.enter("checking the checkpoint and the model's files", is_timed=False)
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the loader forks
        is_resuming = any(watch.gather(bool(oldest_first(checkpoints))))
        lease = claim_run_folder(recipe, watch) if is_resuming else None
        checkpoint = latest_whole(recipe, watch, say)
        recipe, revisions = resolve_alike(recipe, checkpoint, watch)
        self.recipe, zero = recipe, replace(zero, recipe=recipe)
        files = saved_files(recipe, checkpoint, watch)
        self.family = load_family(recipe, files)
        self.prompts = preview_prompts(recipe.sample)
        for prompt in self.prompts:
            self.family.check_prompt(prompt)
        check_metric(self.family)
        if recipe.export and ranks.is_first:
            from ds_train.export.command import check_export

            check_export(self.family, checkpoint)
        if not is_resuming:
            lease = claim_run_folder(recipe, watch)

        watch.enter("indexing the data", is_timed=False)
        self.feed = feed = Feed(self.family, watch, say, checkpoint is not None)
        self.start = start = Start(self.family, feed.sources, feed.planner, checkpoint)
        self.validator = Validator(self.family, feed.held_out, ranks) if feed.held_out else None
        start.fetch()
        self.progress = progress = start.progress
        self.retention = Retention(checkpoints, recipe.checkpoint, progress)
        self.retention.use_basis(self.validator.basis if self.validator else None)
        cursors, step, mandatory_draws = progress.place
        self.last_step = feed.planner.last_step(step, cursors, mandatory_draws)
        self.validated_step = step - 1 if start.owes_validation else step
        self.owes_preview = watch.gather(start.owes_preview)[0]

        def spare_family() -> Family[Any]:
            spare = load_family(recipe, files)
            spare.is_cached = self.family.is_cached
            return spare

        watch.enter("choosing the layout", is_timed=False)
        workload = Workload(feed.planner, feed.survey, recipe.train, self.last_step)
        self._tuner = Tuner(self.family, spare_family, zero, workload, watch)
        self.choice = self._tuner.choice
        for line in describe_choice(self._tuner.reasons):
            say(line)
        with self._tuner.advising():
            self._build(zero.named(self.choice.deepspeed), precision)
            self._check_disk(precision)
            self._load()
        if checkpoint and ranks.is_first:
            self.retention.link_best()

        by_source = SourceLosses([source.name for source in feed.sources], self.family.loss_weights)
        self.meter = Meter(recipe, self.state, ranks, precision, by_source)
        self._to_run = range(progress.step + 1, self.last_step + 1)
        self.tracer = Tracer(recipe, self._to_run, watch, self.meter, say)
        self.bad_steps = BadSteps(self.engine, ranks, recipe.train)
        self.folder = RunFolder(recipe, start, lease, given_recipe, say) if lease else None
        if self.folder and not self._to_run:
            self.folder.record_settings()
        self.evaluation = None
        if self.folder and recipe.evaluation:
            self.evaluation = Evaluation(
                recipe.evaluation, self.folder, progress.step, self.last_step, say
            )
        self._logged_step = progress.step
        self._rate_factor, self._was_applied = 0.0, False
        watch.gather(None)  # a logger may take long to connect
        self.checkpointer = Checkpointer(
            self.family, start, revisions, feed.sources, self.state, watch, lease, self._saved
        )
        self.saver, watch.on_rescue = self.checkpointer.saver, self._rescue

    def _build(self, zero: ZeroConfig, precision: Precision) -> None:
        """Everything that takes a device's memory."""
        recipe, ranks, watch, choice = self.recipe, self.ranks, self.watch, self.choice
        watch.enter("loading the encoders", is_timed=False)
        devices.use_precision(precision)
        if recipe.train.deterministic:
            devices.use_deterministic_kernels()
        dtype = devices.DTYPES[precision]
        choose_kernels(recipe.train.attention, ranks.device, dtype, choice.allows_flex)
        self.family.load_encoders(ranks.device, devices.encoder_dtype(precision))
        if choice.caches_encoders:
            self.family.encoder_cache = EncoderCache(recipe.data.encoder_cache_gib * GIB)
        # The workers fork here. Forked later, they would keep the first values of all state that
        # lies on the host, such as an offloaded optimizer's, as a second copy.
        self._steps = self.feed.steps(self.progress, self.last_step, choice.micro_batch_tokens)
        watch.gather(None)  # collectives have a timeout, and loading has none

        watch.enter("connecting and building the model")
        ranks.connect(recipe.data.workers)
        config = zero.for_deepspeed(
            precision, ranks.count, ranks.per_host, choice.keeps_gathered, choice.compile
        )
        self.engine = build_engine(self.family, config, choice)
        self.engine.register_forward_pre_hook(watch.mark)
        self.state = ShardedState(self.engine, ranks, recipe.ema.decay)
        hardware = f"{ranks.count} x {devices.device_name(ranks.device)}"
        layout = f"ZeRO-{zero.stage_on(ranks.count)} ({zero.path.name}) on {hardware}, {precision}"
        for line in describe_training(recipe, self.state, layout, self.last_step):
            self.display.say(line)

    def _check_disk(self, precision: Precision) -> None:
        state, progress = self.state, self.progress
        trained, frozen = (
            sum(math.prod(state.shapes[name]) for name in names)
            for names in (state.trained, state.frozen)
        )
        frozen_bytes = frozen * devices.DTYPES[precision].itemsize
        need = DiskNeed.of(
            self.recipe, trained, frozen_bytes, self.feed.planner, progress, self.last_step
        )
        refusal, self.stops.saves_on_time = self.watch.gather([need.refusal, need.has_timed])[0]
        if refusal:
            raise UserError(refusal)
        if need.remaining:
            self.display.say(f"Disk     {need.describe()}")

    def _load(self) -> None:
        state, start, say = self.state, self.start, self.display.say
        self.watch.enter("reading the weights", is_timed=False)
        if start.checkpoint:
            start.check_shapes(state.shapes)
            for line in start.describe_resuming():
                say(line)
            state.restore(start.checkpoint)
        else:
            parameters = stored_parameters(self.engine.module)
            state.load(
                "weights", start.initial_weights(state.shapes, parameters, state.frozen, say)
            )
        if self.ranks.device.type == "cpu":  # only now, so that what building took is given back
            devices.reuse_freed_memory()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Inside it, signals ask for a stop, and a failure saves the last step that was taken."""
        with self.stops.listening():
            try:
                with self._tuner.advising():
                    yield
            except Exception as error:
                if not is_lost_connection(error):
                    self.checkpointer.after_failure()
                raise
            self.close()

    def steps(self) -> Iterator[Step]:
        """This rank's share of each step that remains."""
        steps = self.meter.timing_waits(self._steps)
        for number in self._to_run:
            self.tracer.begin_step(number)
            self.watch.enter(f"loading the data of step {number:,}")
            with self.meter.stage("data"):
                step = next(steps)
            self.watch.enter(f"waiting for the other ranks' data of step {number:,}")
            yield step

    def is_due(self, every: int) -> bool:
        step = self.progress.step
        return step == self.last_step or (every > 0 and step % every == 0)

    def owes_validation(self) -> bool:
        is_due = self.validator is not None and self.is_due(self.recipe.validation.every)
        return is_due and self.validated_step < self.progress.step

    def is_save_due(self, epoch_before: float) -> bool:
        settings, epochs = self.recipe.checkpoint, (epoch_before, self.feed.epoch(self.progress))
        # Rounded first, because 0.3 / 0.1 falls just short of 3.
        laps = {int(round(epoch / (settings.every_epochs or math.inf), 9)) for epoch in epochs}
        jobs = self.recipe.evaluation
        is_evaluated = bool(jobs and jobs.every and self.is_due(jobs.every))
        return len(laps) > 1 or self.is_due(settings.every) or is_evaluated

    def review(self, totals: StepTotals, rate_factor: float, was_applied: bool) -> None:
        """After each step. A run that is going wrong is saved, its weights sound, and ends."""
        step, limit = self.progress.step, self.recipe.train.max_bad_steps
        self._rate_factor, self._was_applied = rate_factor, was_applied
        if self.folder and step == self._to_run[0]:
            self.folder.record_settings()
        self.display.advance(step)
        self.saver.finish(timeout=0)
        if self.evaluation:
            self.evaluation.poll()
        if (record := self.bad_steps.review(was_applied)) and self.folder:
            self.folder.log_bad_step(step, record)
            self.display.say(
                f"Step {step:,} is skipped: {record['cause']} not finite ({BAD_STEPS})."
            )
        problem = self.feed.count_skips(totals.samples, totals.faulty)
        if self.bad_steps.in_a_row >= limit:
            problem = (
                f"{limit} steps in a row had a loss or gradients that are not finite "
                f"(train.max_bad_steps). {BAD_STEPS} names their samples and parameters."
            )
        if problem:
            self._save_now()
            raise UserError(problem)

    def stop(self, reason: str) -> None:
        self.display.say(f"Stopping after step {self.progress.step:,}, for {reason}.")
        self._save_now()
        self.stops.clear()

    def log(self) -> None:
        self._logged_step = self.progress.step
        engine, progress = self.engine, self.progress
        measured, skipped = self.meter.collect()
        line = {
            "loss": measured["loss"],
            "grad_norm": float(engine.get_global_grad_norm()) if self._was_applied else math.nan,
            "lr": self.recipe.optimizer.lr * self._rate_factor,
            "updates": progress.updates,
        } | self.feed.figures(progress)
        if self.recipe.optimizer.part_lr:
            line |= {f"lr/{g['part']}": g["lr"] for g in engine.basic_optimizer.param_groups}
        if scaler := self.state.loss_scaler():
            line["loss_scale"] = scaler["cur_scale"]
        if self.folder:
            self.folder.log(progress.step, line | measured, skipped)
        self.display.show(line | measured)
        if skipped:
            self.feed.report_skip(skipped[0][1], progress, self.last_step)

    def save(self, is_timed: bool = False) -> None:
        """A checkpoint's step is logged first, as a resumed run will not repeat it."""
        self.watch.enter(f"saving step {self.progress.step:,}")
        if self._logged_step < self.progress.step:
            self.log()
        if is_timed and self.recipe.checkpoint.keep_timed:
            self.retention.note_timed()
        with self.meter.paused("checkpoint"):
            self.checkpointer.save(self.owes_validation())
        self.stops.note_save()

    def tidy(self) -> None:
        """While no checkpoint is being written."""
        if self.ranks.is_first:
            self.retention.tidy(self.evaluation.unfinished if self.evaluation else ())

    def close(self) -> None:
        self.watch.enter("closing its logs", is_timed=False)  # which may be uploading
        if self.folder:
            self.folder.close()
        self.watch.gather(None)
        self.ranks.barrier()
        self.watch.stop()
        self.ranks.disconnect()

    def _save_now(self) -> None:
        if self.checkpointer.saved_step < self.progress.step:
            self.save()
        self.saver.finish()
        self.ranks.barrier()  # no rank ends the job before the first has shown the checkpoint

    def _rescue(self) -> None:
        """In a thread, while the main one has failed or is stuck."""
        is_new = self.checkpointer.rescue(self.owes_validation)
        everyone = self.watch.gather(self.meter.unlogged_skips, "unlogged skips")
        if is_new and self.folder:
            skips = sorted((at, Skipped(*skip)) for of_rank in everyone for at, skip in of_rank)
            self.folder.log_skipped([each for each in skips if each[0] <= self.progress.step])
            self.display.say(f"Saved {self.checkpointer.path}")

    def _saved(self, path: Path) -> None:
        self.display.say(f"Saved {path}")
        step = int(path.name.removeprefix("step-"))
        if self.evaluation and step not in self.progress.timed:
            self.evaluation.add(step)
        self.tidy()
