"""Keeps each step's metrics on the device, and logs them every `log.every` steps."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ds_train.data.samples import Skipped
from ds_train.distributed.devices import peak_flops, peak_memory_bytes
from ds_train.distributed.layout.speed import lora_flops_share
from ds_train.distributed.ranks import Ranks
from ds_train.evaluation.loss import weighted_means
from ds_train.trainer.callback import Callback
from ds_train.trainer.callbacks.progress_bar import ProgressBar
from ds_train.trainer.data import nothing_usable
from ds_train.trainer.step import StepResult
from ds_train.trainer.timing import Load, load_metrics

logger = logging.getLogger(__name__)
LossWeights = Callable[[Mapping[str, float]], Mapping[str, float | None]]


class SourceLosses:
    def __init__(self, names: Sequence[str], loss_weights: LossWeights) -> None:
        self._names = names
        self._loss_weights = loss_weights
        self._totals: dict[str, Tensor] = {}  # each [2, sources]

    def add(self, per_sample: Mapping[str, Tensor], sources: Sequence[int]) -> None:
        for term, values in per_sample.items():
            if term not in self._totals:
                self._totals[term] = values.new_zeros(2, len(self._names), dtype=torch.float64)
            index = torch.tensor(sources, dtype=torch.long).to(values.device, non_blocking=True)
            self._totals[term].index_add_(1, index, values.detach().double())

    def collect(self, ranks: Ranks) -> dict[str, float]:
        """Over what was added since the last call. Collective."""
        totals, self._totals = self._totals, {}
        if not totals:
            return {}
        by_source = ranks.sum(torch.stack(list(totals.values()))).permute(2, 1, 0).tolist()
        line = {}
        for name, rows in zip(self._names, by_source, strict=True):
            sums, counts = (dict(zip(totals, row, strict=True)) for row in rows)
            if any(counts.values()):
                means = weighted_means(sums, counts, self._loss_weights(counts))
                line[f"source/{name}/loss"] = means["loss"]
        return line


if TYPE_CHECKING:
    from ds_train.trainer.trainer import Trainer


@dataclass
class _Window:
    """Since the last logged line."""

    samples: int = 0
    tokens: int = 0
    flops: float = 0.0
    own_tokens: list[int] = field(default_factory=list)
    own_flops: list[float] = field(default_factory=list)
    binned: dict[str, Tensor] = field(default_factory=dict)
    skipped: list[tuple[int, Skipped]] = field(default_factory=list)
    """This rank's, with their steps."""


class Metrics(Callback):
    def __init__(self, trainer: "Trainer") -> None:
        super().__init__(trainer)
        recipe, ranks, state = trainer.recipe, trainer.ranks, trainer.state
        sizes = state.numel(state.trained), state.numel(state.shapes)
        self._flops_share = lora_flops_share(*sizes) if recipe.lora else 1.0
        stated = (recipe.log.peak_tflops or 0) * 1e12
        self._peak_flops = (stated or peak_flops(ranks.device, trainer.run.precision)) * ranks.count
        names = [source.name for source in trainer.run.data.sources]
        self._by_source = SourceLosses(names, trainer.family.loss_weights)
        self._bar = ProgressBar(trainer.steps_to_run, trainer.run.last_step, ranks.is_first)
        self._window = _Window()
        self._unlogged: StepResult | None = None
        self._has_reported_skips = False

    def on_start(self) -> None:
        self._bar.start()
        self.trainer.cleanups.callback(self._bar.stop)

    def after_step(self, result: StepResult) -> None:
        window, totals, number = self._window, result.totals, self.trainer.progress.step
        window.samples += totals.samples
        window.tokens += totals.tokens
        window.flops += totals.flops * self._flops_share
        window.own_tokens.append(sum(sum(micro.tokens) for micro in result.step.micro_batches))
        window.own_flops.append(sum(micro.flops for micro in result.step.micro_batches))
        window.skipped += [(number, skip) for skip in result.step.skipped]
        for micro_batch, _, losses in result.micro_batches:
            self._by_source.add(losses.per_sample, micro_batch.sources)
            _add(window.binned, losses.binned)
        self._unlogged = result
        self._bar.advance(number)
        if self.trainer.is_due(self.trainer.recipe.log.every):
            self._log()

    def before_checkpoint(self) -> None:
        """A resumed run will not repeat that step."""
        self._log()

    def after_last_step(self) -> None:
        self._bar.stop()

    def after_rescue(self, has_saved: bool) -> None:
        trainer = self.trainer
        everyone = trainer.watchdog.gather(self._window.skipped, "unlogged skips")
        if has_saved and trainer.folder:
            skips = ((at, Skipped(*skip)) for of_rank in everyone for at, skip in of_rank)
            trainer.folder.log_skipped(sorted(skips))

    def _log(self) -> None:
        if (result := self._unlogged) is None:
            return
        trainer, optimizer = self.trainer, self.trainer.recipe.optimizer
        engine, progress, losses = trainer.engine, trainer.progress, self._losses(result)
        line = {
            "loss": losses["loss"],
            "grad_norm": float(engine.get_global_grad_norm()) if result.was_applied else math.nan,
            "lr": optimizer.lr * result.lr_factor,
            "updates": progress.updates,
        } | trainer.run.data.metrics(progress)
        if optimizer.part_lr:
            line |= {f"lr/{g['part']}": g["lr"] for g in engine.basic_optimizer.param_groups}
        if scaler := trainer.state.loss_scaler():
            line["loss_scale"] = scaler["cur_scale"]
        throughput, skipped = self._throughput()
        line |= losses | throughput | trainer.expert_load.collect()
        self._unlogged, self._window = None, _Window()
        trainer.clock.restart()
        if trainer.folder:
            trainer.folder.log(progress.step, line, skipped)
        self._bar.show(line)
        if skipped:
            self._report_skip(skipped[0][1])

    def _losses(self, result: StepResult) -> dict[str, float]:
        """The last step's terms, and the window's losses by source and by bin."""
        ranks, counts, own = self.trainer.ranks, result.totals.counts, dict[str, Tensor]()
        for each in result.micro_batches:
            _add(own, each.losses.sums)
        sums = ranks.sum(torch.stack(list(own.values()))).tolist() if own else []
        weights = self.trainer.family.loss_weights(counts)
        line = weighted_means(dict(zip(own, sums, strict=True)), counts, weights)
        line |= self._by_source.collect(ranks)
        for name, bins in self._window.binned.items():
            for number, (total, count) in enumerate(ranks.sum(bins).T.tolist()):
                if count:
                    line[f"{name}/{number:02d}"] = total / count
        return line

    def _throughput(self) -> tuple[dict[str, float], list[tuple[int, Skipped]]]:
        """And all ranks' skipped samples, which share its collective."""
        window, ranks, clock = self._window, self.trainer.ranks, self.trainer.clock
        load = Load(clock.collect(), window.own_tokens, window.own_flops)
        mine = (clock.data_wait, peak_memory_bytes(ranks.device), window.skipped, load)
        waits, memory, skipped, loads = zip(*ranks.gather(mine), strict=True)
        seconds, steps = clock.elapsed, len(window.own_tokens)
        line = {
            "step_seconds": seconds / steps,
            "data_wait_seconds": max(waits) / steps,
            "samples_per_second": window.samples / seconds,
            "tokens_per_second": window.tokens / seconds,
            "mfu": window.flops / seconds / self._peak_flops,
            "peak_memory_gib": max(memory) / 2**30,
        }
        return line | load_metrics(loads), sorted(skip for of_rank in skipped for skip in of_rank)

    def _report_skip(self, skip: Skipped) -> None:
        progress = self.trainer.progress
        if not progress.samples and (progress.skipped >= 100 or self.trainer.is_finished):
            raise nothing_usable(skip)
        if not self._has_reported_skips:
            logger.info(f"Skipped {skip.key}: {skip.reason}. skipped.jsonl names them all.")
            self._has_reported_skips = True


def _add(sums: dict[str, Tensor], new: Mapping[str, Tensor]) -> None:
    for name, value in new.items():
        sums[name] = value.double() + sums.get(name, 0.0)
