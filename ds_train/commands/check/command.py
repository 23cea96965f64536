"""Gathers the report, prints it, and writes the page."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ds_train.checkpoint.format import Checkpoint, Damaged, oldest_first
from ds_train.checkpoint.pretrained import headers_only
from ds_train.checkpoint.revisions import resolve
from ds_train.commands.check.cluster import Cluster
from ds_train.commands.check.data import Data
from ds_train.commands.check.page import check_page_path, write_page
from ds_train.commands.check.presets import Presets
from ds_train.commands.check.report import Comparison, Report, compare_weights
from ds_train.commands.check.samples import first_cards
from ds_train.commands.train.callbacks import CALLBACKS
from ds_train.data.planner import Survey
from ds_train.data.samples import Skipped
from ds_train.distributed import devices
from ds_train.distributed.layout.advice import remedies
from ds_train.distributed.layout.auto import choose
from ds_train.distributed.layout.hardware import Hardware
from ds_train.distributed.layout.memory import Estimator
from ds_train.distributed.layout.meta_model import MetaModel
from ds_train.errors import UserError
from ds_train.families import load_family
from ds_train.nn.attention.packed import check_attention
from ds_train.recipe.names import HubName
from ds_train.recipe.schema import Recipe
from ds_train.recipe.zero.config import ZeroConfig
from ds_train.terminal import echo, printable_line
from ds_train.trainer.disk import DiskEstimate
from ds_train.trainer.run_folder import check_run_folder
from ds_train.trainer.start.adapters import with_initial_adapters
from ds_train.trainer.start.damage import saved_files
from ds_train.trainer.start.point import StartingPoint
from ds_train.trainer.start.weights import initial_files


def check(
    recipe: Recipe,
    zero: ZeroConfig,
    hardware: Hardware,
    samples: int,
    decode: int,
    out: Path | None,
    shows_recipe: bool = False,
) -> Report:
    """What training would refuse ends it with an error, after the report."""
    out = out.expanduser() if out else recipe.run.path / "check.html"
    check_page_path(out)
    check_run_folder(recipe.run.path)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # indexing and reading fork
    resumed = _resumed(recipe)
    resolved = resolve(recipe, resumed)
    presets = Presets(resolved.recipe, []) if resumed else Presets.of(resolved, zero.recipe_name)
    recipe = presets.recipe
    with headers_only():
        files = saved_files(recipe, resumed) if resumed else initial_files(recipe)
        recipe = with_initial_adapters(recipe, files, resumed)
        family = load_family(recipe, files)
    zero = replace(zero, recipe=recipe)
    for callback in CALLBACKS:
        callback.check(family, resumed, hardware.count)

    data = Data(family)
    if not data.plans:
        raise _refusal("every sample is skipped.", data.survey.skipped[0])
    start = StartingPoint(family, data.sources, data.planner, resumed)
    num_read, broken = data.read_in_full(decode)
    cards = first_cards(family, data, samples)
    spare_family = headers_only()(partial(load_family, recipe, files))
    estimator = Estimator(family, spare_family, zero, data.workload, hardware)
    choice, reasons = choose(estimator)
    need, meta_family = estimator.need(choice), estimator.meta_family
    is_too_large = not need.fits or (need.offloaded and not need.fits_host)
    advice = remedies(estimator, need) if is_too_large else []
    disk = _disk_need(recipe, data, start, need.meta_model, bool(presets.names))
    stored = disk.total(recipe.checkpoint.keep), _download_bytes(resolved.recipe, need.meta_model)
    cluster = None if need.gaps else Cluster.of(estimator, need, *stored)
    weights = Comparison(["not compared with the model"])
    if not presets.names:  # last, as it closes their files
        weights = compare_weights(start, need.meta_model.inventory)
    precision, encoders = estimator.precision, meta_family.encoders
    refusal = meta_family.refusal or weights.refusal
    try:
        _refuse_too_many_skips(data.survey, num_read, broken, recipe.data.max_skipped)
        check_attention(recipe.train.attention, None, devices.DTYPES[precision])
        if disk.refusal and not presets.names:  # or the run is meant for another machine
            raise UserError(disk.refusal)
    except UserError as error:
        refusal = refusal or error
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
        cluster,
        [presets.finding] if presets.names else [],
        is_refused=bool(refusal),
    )
    for line in report.lines():
        echo(printable_line(line))
    if shows_recipe:
        echo(f"\n{report.recipe_text.rstrip()}")
    write_page(out, report, cards)
    echo(f"\nWrote {out}, with {len(cards):,} sample(s) as the model will see them.")
    if refusal:
        raise refusal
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


def _disk_need(
    recipe: Recipe, data: Data, start: StartingPoint, meta_model: MetaModel, is_preset: bool
) -> DiskEstimate:
    progress = start.progress
    has_steps = data.planner.has_steps_left(*progress.place)
    last_step = max(data.length().count, progress.step + 1) if has_steps else progress.step
    shapes, frozen = meta_model.inventory.shapes, meta_model.inventory.frozen
    with suppress(UserError), headers_only():  # the report says why weights cannot be compared
        frozen = frozen - set(start.published_tensors(shapes, frozen))
    if is_preset and recipe.lora and not recipe.checkpoint.keep_base:
        frozen = set()  # they will stay on the Hub
    stored = sum(math.prod(shapes[name]) for name in frozen) * meta_model.dtype.itemsize
    return DiskEstimate.of(
        recipe, meta_model.count(True), stored, data.planner, progress, last_step
    )


def _download_bytes(recipe: Recipe, meta_model: MetaModel) -> int:
    """Published weights are mostly in 16 bits."""
    if not HubName.of(recipe.model.init_from or ""):
        return 0
    return 2 * (meta_model.count(False) + (0 if recipe.lora else meta_model.count(True)))


def _refuse_too_many_skips(
    survey: Survey, num_read: int, broken: Sequence[Skipped], limit: float
) -> None:
    by_index = [skip for skip in survey.skipped if skip.is_faulty]
    by_reading = [skip for skip in broken if skip.is_faulty]
    usable = survey.buckets.total() / (survey.buckets.total() + len(by_index))
    share = 1 - usable * (1 - len(by_reading) / max(num_read, 1))
    if round(share, 9) > limit:
        raise _refusal(
            f"{share:.0%} of the samples are skipped, more than data.max_skipped ({limit:g}), so "
            "training would stop. Fix the data, or raise that.",
            [*by_index, *by_reading][0],
        )


def _refusal(problem: str, first: Skipped) -> UserError:
    return UserError(printable_line(f"data.sources: {problem} The first is {first}."))
