"""Gathers the report, prints it, and writes the page."""

import os
from dataclasses import replace
from pathlib import Path

from ds_train.check.data import Data
from ds_train.check.page import write_page
from ds_train.check.report import Report, printable
from ds_train.check.samples import first_cards
from ds_train.check.weights import Comparison, compare_weights
from ds_train.checkpoint.format import Checkpoint
from ds_train.checkpoint.pretrained import headers_only
from ds_train.checkpoint.revisions import resolve
from ds_train.data.samples import Skipped
from ds_train.distributed.layout.advice import remedies
from ds_train.distributed.layout.auto import choose
from ds_train.distributed.layout.hardware import Hardware
from ds_train.distributed.layout.memory import Estimator
from ds_train.errors import UserError
from ds_train.export.command import check_export
from ds_train.families import load_family
from ds_train.prompts import preview_prompts
from ds_train.recipe.schema import Recipe
from ds_train.recipe.zero import ZeroConfig
from ds_train.trainer.initial import files_of_export
from ds_train.trainer.run_folder import check_run_folder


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
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise UserError(f"--out takes the name of an .html file, such as check.html, not {out}.")
    hardware = Hardware.described(gpus, gpu_memory)
    check_run_folder(recipe.run.path)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # indexing and reading fork
    resumed = Checkpoint.find(recipe.run.path / "checkpoints")
    recipe = resolve(recipe, resumed).recipe
    zero = replace(zero, recipe=recipe)
    with headers_only():
        family = load_family(recipe, _saved_files(recipe, resumed))
    for prompt in preview_prompts(recipe.sample):
        family.check_prompt(prompt)
    check_export(family)

    data = Data(family, print)
    if not data.plans:
        raise _refusal("every sample is skipped.", data.survey.skipped[0])
    num_read, broken = data.read_in_full(decode)
    cards = first_cards(family, data, samples)
    estimator = Estimator(family, lambda: family, zero, data.workload, hardware)
    choice, reasons = choose(estimator)
    need, sketched = estimator.need(choice), estimator.sketched
    advice = [] if need.fits else remedies(estimator, need)
    weights = Comparison([f"those of {resumed.path}"]) if resumed else None
    weights = weights or compare_weights(family, need.sketch.model)
    precision, encoders = estimator.precision, sketched.encoders
    report = Report(
        data, num_read, broken, need, reasons, precision, encoders, advice, weights.lines
    )
    for line in report.lines():
        print(printable(line))
    write_page(out, report, cards)
    print(f"\nWrote {out}, with {len(cards):,} sample(s) as the model will see them.")
    if refusal := sketched.refusal or weights.refusal:
        raise refusal
    _refuse_too_many_skips(report, recipe.data.max_skipped)
    return report


def _saved_files(recipe: Recipe, resumed: Checkpoint | None) -> Path | None:
    """As training finds them, but without reading the checkpoint's weights to verify them."""
    location = recipe.model.init_from
    if checkpoint := resumed or (location and Checkpoint.find(Path(location))):
        return checkpoint.files_for(recipe.family, *recipe.kin)
    return files_of_export(recipe)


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
    return UserError(printable(f"data.sources: {problem} The first is {first}."))
