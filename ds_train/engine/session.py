"""Sets a run up, and does its periodic work: logs, validation, checkpoints, previews."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from ds_train.data.loader import Step
from ds_train.engine import devices, internals
from ds_train.engine.build import build_engine
from ds_train.engine.by_source import SourceLosses
from ds_train.engine.checkpoint import Best, Checkpoint, Manifest, Progress, write_checkpoint
from ds_train.engine.feed import Feed
from ds_train.engine.initial import initial_weights, open_init_from, saved_files, with_backbones
from ds_train.engine.meter import Meter
from ds_train.engine.progress import Display
from ds_train.engine.ranks import Ranks
from ds_train.engine.resume import check_resume, source_records
from ds_train.engine.retention import Retention
from ds_train.engine.run_folder import RunFolder, check_run_folder, lock_run_folder
from ds_train.engine.state import ShardedState
from ds_train.engine.summary import describe_training
from ds_train.engine.validation import Validator
from ds_train.errors import UserError
from ds_train.families import load_family
from ds_train.prompts import preview_prompts
from ds_train.recipe.schema import Recipe
from ds_train.recipe.zero import ZeroConfig


class Session:
    def __init__(self, recipe: Recipe, zero: ZeroConfig) -> None:
        self.recipe = recipe
        self.ranks = ranks = Ranks.from_environment()
        self.display = Display(ranks.is_first)
        self.run_dir = recipe.run.path
        precision = zero.precision(devices.default_precision(ranks.device))
        config = zero.for_deepspeed(precision, ranks.count, ranks.per_host)
        check_run_folder(self.run_dir)

        # What can be refused, or may take long on one rank, comes before the ranks connect.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the loader forks
        self.family = load_family(recipe, saved_files(recipe))
        self.prompts = preview_prompts(recipe.sample)
        for prompt in self.prompts:
            self.family.check_prompt(prompt)
        self.feed = feed = Feed(self.family, ranks, self.display.say)
        self.validator = Validator(self.family, feed.held_out, ranks) if feed.held_out else None
        if ranks.is_first:
            lock_run_folder(self.run_dir)
        checkpoint = Checkpoint.find(self.run_dir / "checkpoints")
        changes = check_resume(checkpoint, recipe, feed.sources) if checkpoint else []
        given_weights = None if checkpoint else open_init_from(self.family)
        backbones = {} if checkpoint or recipe.model.init_from else self.family.backbones()
        self.progress = Progress(cursors=feed.planner.start)
        if checkpoint:
            self.progress = checkpoint.manifest.progress
        self.retention = Retention(
            self.run_dir / "checkpoints", recipe.checkpoint.keep, self.progress
        )
        cursors, step, mandatory_draws = self.progress.place
        self.last_step = feed.planner.last_step(step, cursors, mandatory_draws)
        devices.use_precision(precision)
        self.family.load_encoders(ranks.device, devices.encoder_dtype(precision))

        ranks.connect(recipe.data.workers)
        if len(set(ranks.gather(self.progress.step))) > 1:
            raise UserError(f"run.dir: the hosts do not share {self.run_dir}. Use a shared disk.")
        self.engine = build_engine(self.family, config)
        self.state = ShardedState(self.engine, ranks, recipe.ema.decay)
        hardware = f"{ranks.count} x {devices.device_name(ranks.device)}"
        layout = f"ZeRO-{zero.stage} ({zero.path.name}) on {hardware}, {precision}"
        for line in describe_training(recipe, self.state, layout, self.last_step):
            self.display.say(line)
        if checkpoint:
            self._restore(checkpoint, changes)
        else:
            parameters = dict(self.engine.module.named_parameters())
            weights = initial_weights(
                self.family, given_weights, self.state.shapes, parameters, self.display.say
            )
            self.state.load("weights", with_backbones(weights, backbones, self.display.say))

        stated_peak = (recipe.log.peak_tflops or 0) * 1e12
        peak = stated_peak or devices.peak_flops(ranks.device, precision)
        by_source = SourceLosses([source.name for source in feed.sources], self.family.loss_weights)
        self.meter = Meter(ranks, peak, by_source)
        self.folder = RunFolder(recipe, self.progress.step) if ranks.is_first else None

    def steps(self) -> Iterator[Step]:
        """This rank's share of each step that remains."""
        return self.meter.timing_waits(self.feed.steps(self.progress, self.last_step))

    def is_due(self, every: int) -> bool:
        step = self.progress.step
        return step == self.last_step or (every > 0 and step % every == 0)

    def log(self, rate_factor: float, was_applied: bool) -> None:
        engine, progress = self.engine, self.progress
        measured, skipped = self.meter.collect()
        line = {
            "loss": measured["loss"],
            "grad_norm": float(engine.get_global_grad_norm()) if was_applied else math.nan,
            "lr": self.recipe.optimizer.lr * rate_factor,
            "updates": progress.updates,
        } | self.feed.figures(progress)
        if self.recipe.optimizer.part_lr:
            line |= {f"lr/{g['part']}": g["lr"] for g in engine.basic_optimizer.param_groups}
        if scaler := internals.loss_scaler_state(engine):
            line["loss_scale"] = scaler["cur_scale"]
        if self.folder:
            self.folder.log(progress.step, line | measured, skipped)
        self.display.show(line | measured)
        if skipped:
            self.feed.report_skip(skipped[0][1], progress, self.last_step)

    def validate(self) -> bool:
        """Returns whether these weights are the best so far."""
        if (validator := self.validator) is None:
            return False
        step, metric = self.progress.step, self.recipe.validation.metric
        with self._evaluating(validator.uses_ema):
            line, skipped = validator.measure(self.engine)
            questions = [prompt for prompt, _ in validator.examples]
            answers = self.family.generate(self.engine, questions) if questions else []
            figures, generated = validator.assess(self.engine)
        if self.folder:
            self.folder.log_validation(step, line | figures, skipped)
            for source, shown in generated.items():
                self.folder.add_generated(step, source, shown)
            if answers:
                self.folder.add_answers(step, validator.examples, answers)

        value, is_extra = line.get(metric, math.nan), not self.is_due(self.recipe.checkpoint.every)
        result = Best(step=step, value=value, basis=validator.basis, is_extra=is_extra)
        is_best = step > 0 and self.retention.consider(result)
        skips = f", {len(skipped):,} skipped" if skipped else ""
        self.display.say(
            f"Validation at step {step:,}: {metric} {value:.4f} on {line['samples']:,} samples"
            f"{skips}{', the best checkpoint so far' if is_best else ''}"
        )
        return is_best

    def save(self) -> None:
        state = self.state
        manifest = Manifest(
            progress=self.progress,
            recipe=self.recipe.model_dump(mode="json"),
            sources=source_records(self.feed.sources),
            adam_steps=state.adam_steps(),
            loss_scaler=internals.loss_scaler_state(self.engine),
            shapes=state.shapes,
            trained=state.trained,
            kinds=list(state.kinds),
        )
        pieces = {kind: state.pieces_to_save(kind) for kind in state.kinds}
        with self.meter.paused():
            folder = self.run_dir / "checkpoints"
            path = write_checkpoint(folder, manifest, pieces, self.ranks, self.family.save_files)
            if self.ranks.is_first:
                self.retention.tidy()
        self.display.say(f"Saved {path}")

    def preview(self) -> None:
        """Every rank generates the same, because ZeRO-3 needs them all in each forward pass."""
        with self._evaluating(ema=True):
            outputs = self.family.generate(self.engine, self.prompts)
        if self.folder:
            path = self.folder.add_preview(self.progress.step, self.prompts, outputs)
            self.display.say(f"{'Drew' if path.suffix == '.png' else 'Wrote'} {path}")

    def close(self) -> None:
        progress = self.progress
        skips = (
            f"; {progress.skipped:,} skipped, named in skipped.jsonl" if progress.skipped else ""
        )
        self.display.say(
            f"Finished at step {progress.step:,}: {progress.samples:,} samples{skips}."
        )
        if idle := progress.step - progress.updates:
            self.display.say(
                f"{idle:,} step(s) changed no weights: no data, or gradients not finite."
            )
        if self.folder:
            self.folder.close()
        self.ranks.disconnect()

    @contextmanager
    def _evaluating(self, ema: bool) -> Iterator[None]:
        weights = self.state.ema_weights() if ema else nullcontext()
        with self.meter.paused(), weights, torch.no_grad():
            self.engine.eval()
            yield
            self.engine.train()

    def _restore(self, checkpoint: Checkpoint, changes: list[str]) -> None:
        manifest = checkpoint.manifest
        if manifest.shapes != self.state.shapes:
            name, _ = min(manifest.shapes.items() ^ self.state.shapes.items())
            raise UserError(
                f"{checkpoint.path} is of another model: {name} differs. Restore the recipe's "
                "model and encoders, or set run.dir to another folder."
            )
        self.display.say(f"Resuming from {checkpoint.path}")
        if self.recipe.model.init_from:
            self.display.say("  model.init_from is not read again; it applies to a new run.dir")
        for change in changes:
            self.display.say(f"  changed {change}")
        for kind in self.state.kinds:
            self.state.load(kind, checkpoint.read(kind))
        self.state.restore_adam_steps(manifest.adam_steps)
        internals.restore_loss_scaler(self.engine, manifest.loss_scaler)
        if self.ranks.is_first:
            self.retention.link_best()
