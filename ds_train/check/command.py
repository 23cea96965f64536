"""Gathers the report, prints it, and writes the page."""

import os
from dataclasses import replace
from pathlib import Path

import torch

from ds_train.check.data import Data
from ds_train.check.page import check_page_path, write_page
from ds_train.check.report import Report
from ds_train.check.samples import first_cards
from ds_train.check.weights import compare_weights
from ds_train.checkpoint.format import Checkpoint, Damaged, oldest_first
from ds_train.checkpoint.pretrained import headers_only
from ds_train.checkpoint.revisions import resolve
from ds_train.data.samples import Skipped
from ds_train.distributed.layout.advice import remedies
from ds_train.distributed.layout.auto import choose
from ds_train.distributed.layout.hardware import Hardware
from ds_train.distributed.layout.memory import Estimator
from ds_train.distributed.layout.sketch import Sketch
from ds_train.distributed.ranks import check_traced_ranks
from ds_train.errors import UserError
from ds_train.export.command import check_export
from ds_train.families import load_family
from ds_train.nn.attention.backend import check_attention
from ds_train.prompts import preview_prompts
from ds_train.recipe.schema import Recipe
from ds_train.recipe.zero import ZeroConfig
from ds_train.terminal import printable_line, say
from ds_train.trainer.callbacks.validation import check_metric, first_usable
from ds_train.trainer.damage import saved_files
from ds_train.trainer.disk import DiskNeed
from ds_train.trainer.initial import initial_files
from ds_train.trainer.run_folder import check_run_folder
from ds_train.trainer.start import Start


def check(
    recipe: Recipe,
    zero: ZeroConfig,
    gpus: int | None,
    gpu_memory: float | None,
    samples: int,
    decode: int,
    out: Path | None,
) -> Report:
    """What training would refuse ends it with an error, after the report."""
    out = out.expanduser() if out else recipe.run.path / "check.html"
    check_page_path(out)
    hardware = Hardware.described(gpus, gpu_memory)
    check_run_folder(recipe.run.path)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # indexing and reading fork
    check_traced_ranks(recipe, hardware.count)
    resumed = _resumed(recipe)
    recipe = resolve(recipe, resumed).recipe
    zero = replace(zero, recipe=recipe)
    with headers_only():
        files = saved_files(recipe, resumed) if resumed else initial_files(recipe)
        family = load_family(recipe, files)
    for prompt in preview_prompts(recipe.sample):
        family.check_prompt(prompt)
    check_metric(family)
    check_export(family, resumed)

    data = Data(family, say)
    if not data.plans:
        raise _refusal("every sample is skipped.", data.survey.skipped[0])
    start = Start(family, data.sources, data.planner, resumed)
    for source in data.held_out:
        first_usable(family, source)
    num_read, broken = data.read_in_full(decode)
    cards = first_cards(family, data, samples)
    estimator = Estimator(family, lambda: family, zero, data.workload, hardware)
    choice, reasons = choose(estimator)
    need, sketched = estimator.need(choice), estimator.sketched
    advice = [] if need.fits else remedies(estimator, need)
    weights = compare_weights(start, need.sketch.model)
    disk = _disk_need(recipe, data, start, need.sketch)
    precision, encoders = estimator.precision, sketched.encoders
    report = Report(
        data,
        num_read,
        broken,
        need,
        reasons,
        precision,
        encoders,
        advice,
        weights.lines,
        disk.describe(),
    )
    for line in report.lines():
        say(printable_line(line))
    write_page(out, report, cards)
    say(f"\nWrote {out}, with {len(cards):,} sample(s) as the model will see them.")
    if refusal := sketched.refusal or weights.refusal:
        raise refusal
    _refuse_too_many_skips(report, recipe.data.max_skipped)
    if recipe.train.attention == "flash" and precision not in ("bf16", "fp16"):
        check_attention("flash", torch.device("cpu"), torch.float32)
    if disk.refusal:
        raise UserError(disk.refusal)
    return report


def _resumed(recipe: Recipe) -> Checkpoint | None:
    """The latest that can be opened. Only training reads the weights, to verify them."""
    damages = []
    for path in reversed(oldest_first(recipe.run.path / "checkpoints")):
        try:
            return Checkpoint.open(path)
        except Damaged as damage:
            damages.append(damage)
    if damages:
        raise damages[0]
    return None


def _disk_need(recipe: Recipe, data: Data, start: Start, sketch: Sketch) -> DiskNeed:
    progress = start.progress
    has_steps = data.planner.has_steps_left(*progress.place)
    last_step = max(data.length().count, progress.step + 1) if has_steps else progress.step
    frozen = sum(each.nbytes for each in sketch.model.parameters() if not each.requires_grad)
    return DiskNeed.of(recipe, sketch.count(True), frozen, data.planner, progress, last_step)


def _refuse_too_many_skips(report: Report, limit: float) -> None:
    survey = report.data.survey
    by_index = [skip for skip in survey.skipped if skip.is_faulty]
    by_reading = [skip for skip in report.broken if skip.is_faulty]
    usable = survey.buckets.total() / (survey.buckets.total() + len(by_index))
    share = 1 - usable * (1 - len(by_reading) / max(report.num_read, 1))
    if round(share, 9) > limit:
        raise _refusal(
            f"{share:.0%} of the samples are skipped, more than data.max_skipped ({limit:g}), so "
            "training would stop. Mend the data, or raise that.",
            [*by_index, *by_reading][0],
        )


def _refusal(problem: str, first: Skipped) -> UserError:
    return UserError(printable_line(f"data.sources: {problem} The first is {first}."))
