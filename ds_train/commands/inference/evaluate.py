"""`ds-train eval`: scores one or several models on a source."""

import itertools
import json
import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL.Image import Image

from ds_train.commands.inference.inputs import Inputs, Skips, SourceArgument
from ds_train.commands.inference.listing import Line, inputs_of, names_of, save_part
from ds_train.commands.inference.model import LoadedModel, ModelSpec, default_device, short_names
from ds_train.commands.inference.progress import showing_progress
from ds_train.commands.inference.table import Result, table
from ds_train.commands.inference.workers import Workers, count_ranks
from ds_train.data.planner import plan_in_order
from ds_train.data.samples import Sample, Skipped
from ds_train.errors import FilteredOut, SkipSample, UserError
from ds_train.evaluation.jobs import plan_jobs, skipped
from ds_train.evaluation.loss import LossTotals
from ds_train.evaluation.metrics import Function, Scorer, Scores, resolve_metric, summarize
from ds_train.family import Assessment, EncoderUse, Family
from ds_train.files import replacing, unused_path
from ds_train.generation.prompts import Answer, CutAnswer
from ds_train.output import is_empty, not_empty
from ds_train.previews import parts_of
from ds_train.recipe.schema import METRICS
from ds_train.terminal import echo

logger = logging.getLogger(__name__)
Metric = str | Function
LOSS, GENERATED = "loss", "generated"
_SAMPLES_LOOKED_AT = 20  # to choose a metric


def evaluate(
    runs: Sequence[Path],
    source: SourceArgument,
    metrics: Sequence[Metric] = (),
    out: Path | None = None,
    ema: bool | None = None,
    overrides: Sequence[str] = (),
    nproc: int | None = None,
) -> list[Result]:
    """`out` gets `results.json` and `predictions.jsonl`."""
    for metric in metrics:
        if metric not in (LOSS, GENERATED):
            resolve_metric(metric, "--metric", others=(LOSS, GENERATED))
    if out and not is_empty(out):
        raise not_empty(out)
    specs = [ModelSpec.open(run, [*overrides, *source.overrides], ema) for run in runs]
    if not metrics:
        metrics = _default_metrics(family := specs[0].open_family(), source.open(family))
    evaluators = [_Evaluator(spec, source, metrics) for spec in specs]
    scorer = None
    if scored := [each for each in metrics if each not in (LOSS, GENERATED)]:
        clip_model = specs[0].trained.recipe.validation.clip_model
        scorer = Scorer(scored, "--metric", clip_model, default_device())
    out = out or unused_path(Path("evals"), f"{evaluators[0].source_name}-")
    out.mkdir(parents=True, exist_ok=True)
    results, predictions = list[Result](), _Predictions(out)
    skips = [Skips(out / "skipped.jsonl", spec.name) for spec in specs]
    for own in skips:  # each evaluator goes with its frozen encoders
        results.append(evaluators.pop(0).run(scorer, predictions, own, nproc))
        write_results(out / "results.json", results, len(specs))
    if logger.isEnabledFor(logging.INFO):
        echo(table(short_names(specs), results))
    logger.info(f"The results{' and predictions' if predictions.count else ''} are in {out}.")
    for spec, own, result in zip(specs, skips, results, strict=True):
        own.check(result["samples"] + result["skipped"], spec.trained.recipe.data.max_skipped)
    return results


def write_results(path: Path, results: Sequence[Result], num_models: int) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(results if num_models > 1 else results[0], indent=1) + "\n")


def _default_metrics(family: Family[Any], inputs: Inputs) -> list[str]:
    """Never a function that a stored recipe names, as that may come from anyone."""
    first = itertools.islice(inputs, _SAMPLES_LOOKED_AT)
    cases = [job.case for job in plan_jobs(family, first, on_skip=lambda _: None)]
    answered = [case for case in cases if case.reference is not None]
    if any(case.is_assessed for case in cases):
        return [GENERATED]
    if stored := [name for name in family.recipe.validation.generating_metrics if name in METRICS]:
        return stored
    if not answered:
        return [LOSS]
    if all(case.options for case in answered):
        return ["choice"]
    return ["number" if all("####" in str(case.reference) for case in answered) else "exact"]


class _Predictions:
    def __init__(self, folder: Path) -> None:
        self.folder, self.count = folder, 0

    def add(self, head: Line, parts: Mapping[str, Image | str], tail: Line) -> None:
        """An image is given as its file's name."""
        written = {}
        for name, part in parts.items():
            stem = "-".join([f"{self.count:04d}", *re.findall(r"\w+", name)])[:100]
            written[name] = part if isinstance(part, str) else save_part(self.folder, stem, part)
        line = head | {"prediction": written.get("", written)} | tail
        with (self.folder / "predictions.jsonl").open("a") as file:
            file.write(json.dumps(line) + "\n")
        self.count += 1


class _Evaluator:
    """For one model. It refuses what it can before any weights are read."""

    def __init__(self, spec: ModelSpec, source: SourceArgument, metrics: Sequence[Metric]) -> None:
        self._spec, self._metrics = replace(spec, computes_loss=LOSS in metrics), metrics
        self._family = family = self._spec.open_family()
        self._inputs, self._num_cut = source.open(family), 0
        self._tokens = self._passes = 0
        names = [each.name for each in self._inputs.sources]
        self.source_name = "-".join(names) or Path(source.text).stem
        if self._inputs.prompts and (LOSS in metrics or GENERATED in metrics):
            raise UserError(
                f"{source.text} holds prompts alone. Give --metric clip, or module:function."
            )
        if GENERATED in metrics:
            if family.assessed_figures() == ():
                raise UserError(f"--metric: {family.recipe.family} has no scores of its own.")
            family.start_assessing()  # for its refusals

    def run(
        self, scorer: Scorer | None, predictions: _Predictions, skips: Skips, nproc: int | None
    ) -> Result:
        spec, recipe, total = self._spec, self._family.recipe, len(self._inputs)
        logger.info(f"Evaluating the {spec.kind} weights of {spec.name} on {total:,} samples")
        use = EncoderUse(has_other_prompts=bool(scorer) or GENERATED in self._metrics)
        num_ranks = count_ranks(nproc, total, recipe.sample.batch_size)
        lines = list[Result]()
        with Workers(spec, self._family, use, num_ranks) as workers:
            if scorer:
                scored = list(self._score(workers, scorer, predictions, skips))
                speed = {"tokens_per_pass": self._tokens / self._passes} if self._passes else {}
                lines.append({"samples": len(scored)} | summarize(scored, scorer.names) | speed)
            if GENERATED in self._metrics:
                scored = list(self._assess(workers, predictions, skips))
                lines.append({"samples": len(scored)} | summarize(scored))
            if LOSS in self._metrics:
                lines.append(self._loss(workers, skips))
        skips.report()
        if not all(line["samples"] for line in lines):
            raise UserError(f"no sample could be scored, such as {[*skips.found][-1]}.")
        result: Result = {"checkpoint": spec.name, "weights": spec.kind, "source": self.source_name}
        result |= {"samples": lines[0]["samples"], "skipped": total - lines[0]["samples"]}
        if self._num_cut:
            result["cut"] = self._num_cut
            logger.warning(f"{self._num_cut:,} answer(s) were cut short at sample.max_tokens.")
        for line in lines:
            if (count := line.pop("samples")) != result["samples"]:
                line[f"{next(iter(line))}_samples"] = count
            result |= {name: v if math.isfinite(v) else None for name, v in line.items()}
        return result

    def _score(
        self, workers: Workers, scorer: Scorer, predictions: _Predictions, skips: Skips
    ) -> Iterator[Scores]:
        total = len(self._inputs)
        jobs, queued = itertools.tee(
            plan_jobs(self._family, self._inputs, skips.add, 1, scorer.checked)
        )
        outputs = workers.map(LoadedModel.generate, (job.case.prompt for job in queued), total)
        with showing_progress("scored", total) as advance:
            for output, job in zip(outputs, jobs, strict=True):
                if scores := scorer.score(job.case, output):
                    yield scores
                else:
                    reason = FilteredOut("no metric applies to its output")
                    skips.add(skipped(job.visit or job.case.prompt, reason))
                tail: Line = {"reference": job.case.reference, "scores": scores}
                tail |= {"seed": job.case.prompt.seed, "checkpoint": self._spec.name}
                if isinstance(output, CutAnswer):
                    tail["is_cut"], self._num_cut = True, self._num_cut + 1
                if isinstance(output, Answer) and output.passes:
                    tail |= {"tokens": output.tokens, "passes": output.passes}
                    self._tokens += output.tokens
                    self._passes += output.passes
                predictions.add(inputs_of(job), parts_of(output), tail)
                advance(job.position + 1)

    def _assess(
        self, workers: Workers, predictions: _Predictions, skips: Skips
    ) -> Iterator[Scores]:
        def usable() -> Iterator[Sample]:
            for plan in plan_in_order(self._inputs.visits(), self._family.cost, per_step=1):
                for skip in plan.skipped:
                    skips.add(skip)
                for visit in plan.visits:
                    try:
                        yield visit.read()
                    except SkipSample as reason:
                        skips.add(Skipped.of(visit, reason))

        (samples, queued), total = itertools.tee(usable()), len(self._inputs)
        visits = (sample.visit for sample in samples)
        pairs = zip(workers.map(LoadedModel.assess, queued, total), visits, strict=True)
        with showing_progress("scored", total) as advance:
            for done, (assessment, visit) in enumerate(pairs, start=1):
                if isinstance(assessment, Assessment):
                    scores = {f"{GENERATED}/{k}": float(v) for k, v in assessment.figures.items()}
                    tail = {"scores": scores, "checkpoint": self._spec.name}
                    predictions.add(names_of(visit), assessment.shown, tail)
                    yield scores
                else:
                    skips.add(
                        Skipped.of(visit, assessment or FilteredOut("its source has no target"))
                    )
                advance(done)

    def _loss(self, workers: Workers, skips: Skips) -> Result:
        totals, total = LossTotals(), len(self._inputs)
        with showing_progress("measured", total) as advance:
            for batch in workers.map(LoadedModel.losses, self._inputs.visits(), total):
                totals.add(batch)
                advance(totals.samples + len(totals.skipped))
        for skip in totals.skipped:
            skips.add(skip)
        return {"samples": totals.samples} | (totals.means(self._family) if totals.samples else {})
