"""What a run is about to do, and what it has done, in a few lines."""

import logging
import re
import shlex
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from ds_train.checkpoint.format import Progress, checkpoint_path
from ds_train.data.dataset import IndexedSource
from ds_train.data.planner import Survey
from ds_train.data.records.parsing import is_text
from ds_train.data.samples import Sample, Visit
from ds_train.errors import SkipSample
from ds_train.family import Family
from ds_train.recipe.schema import Recipe

logger = logging.getLogger(__name__)


def log_lines(lines: Iterable[str]) -> None:
    for line in lines:
        logger.info(line)


def describe_data(sources: Sequence[IndexedSource], survey: Survey) -> Iterator[str]:
    total_weight = sum(source.weight for source in sources)
    for source in sources:
        share = f", {source.weight / total_weight:.1%} of the mix" if len(sources) > 1 else ""
        repeated = f", {source.epoch_size:,} in an epoch" if source.repeats != 1 else ""
        yield labelled(
            "Data",
            f"{_title(source, sources)}: {source.num_samples:,} samples "
            f"in {len(source.shards):,} shard(s){repeated}{share}",
        )
        if source.left_out:
            yield labelled("", f"  {source.left_out}")
    is_whole_epoch = survey.num_drawn == sum(source.epoch_size for source in sources)
    scope = "epoch" if is_whole_epoch else f"{survey.num_drawn:,} samples"
    groups: dict[str, Counter[str]] = {}
    for group, bucket in sorted(survey.buckets, key=lambda key: _in_numeric_order(" ".join(key))):
        if bucket:
            groups.setdefault(group, Counter())[bucket] = survey.buckets[group, bucket]
    for group, counts in groups.items():
        yield labelled("Buckets", f"{group}: {counts.total():,} samples in the first {scope}")
        cells = "  ".join(f"{name}: {n:,}".replace(" ", "\0") for name, n in counts.items())
        yield from (
            labelled("", f"  {line}".replace("\0", " ")) for line in textwrap.wrap(cells, 66)
        )
    if survey.skipped:
        first = survey.skipped[0]
        example = f"such as {first.key}: {first.reason}"
        yield labelled("Skipped", f"{len(survey.skipped):,} in the first {scope}, {example}")


def describe_remarks(family: Family[Any], visits: Sequence[Visit]) -> Iterator[str]:
    """Counts what trains, but perhaps not as it was meant to."""
    if type(family).remarks is Family.remarks:
        return

    def read(visit: Visit) -> Sample | None:
        with suppress(SkipSample):
            return visit.read(list(filter(is_text, visit.members)))
        return None

    with ThreadPoolExecutor(16) as pool:  # they may be far away
        samples = list(filter(None, pool.map(read, visits)))
    keys = defaultdict(list)
    for sample in samples:
        with suppress(SkipSample):  # it is named when its turn comes
            for remark in family.remarks(sample):
                keys[remark].append(sample.visit.key)
    for remark, found in keys.items():
        count = f"{len(found):,} of the first {len(visits):,}"
        yield labelled("Captions", f"{count} are {remark}, such as that of {found[0]}")


def describe_validation(sources: Sequence[IndexedSource]) -> Iterator[str]:
    for source in sources:
        yield labelled("Validation", f"{_title(source, sources)}: {source.num_samples:,} samples")


def describe_choice(reasons: Sequence[str]) -> Iterator[str]:
    for number, reason in enumerate(reasons):
        yield labelled("" if number else "Chosen", reason)


def describe_savings(recipe: Recipe, expert_group: int) -> str:
    """To follow the description of a layout."""
    text = f", experts over {expert_group} ranks" if expert_group > 1 else ""
    kind = recipe.lora and recipe.lora.quantize
    return f"{text}, frozen blocks in {kind}" if kind else text


def describe_training(
    recipe: Recipe, trained: int, total: int, hardware: str, last_step: int
) -> Iterator[str]:
    frozen = f", {total - trained:,} frozen" if trained < total else ""
    yield labelled("Model", f"{recipe.family}: {trained:,} trained parameters{frozen}")
    yield labelled("Engine", hardware)
    train = recipe.train
    batch = (
        f"{train.batch_size:,} samples" if train.batch_size else f"{train.batch_tokens:,} tokens"
    )
    yield labelled("Run", f"{recipe.run.dir}: {last_step:,} steps of {batch}")


def describe_result(progress: Progress, is_finished: bool, has_trained: bool) -> Iterator[str]:
    if is_finished:
        if not has_trained:
            yield "No step was left to train."
        skips = (
            f"; {progress.skipped:,} skipped, named in skipped.jsonl" if progress.skipped else ""
        )
        yield f"Finished at step {progress.step:,}: {progress.samples:,} samples{skips}."
    if idle := progress.step - progress.updates:
        yield f"{idle:,} step(s) changed no weights: no data, or NaN or Inf."


def describe_next_steps(
    family: Family[Any], progress: Progress, is_finished: bool
) -> Iterator[str]:
    recipe, best = family.recipe, progress.best
    path = checkpoint_path(recipe.run.path / "checkpoints", best.step if best else progress.step)
    if best:
        yield f"Best checkpoint: {path} (validation {recipe.validation.metric} {best.value:.4f})"
    elif progress.step:
        yield f"Last checkpoint: {path}"
    if not is_finished:
        yield "Start the same command again to resume."
        return
    if type(family).generate is not Family.generate:
        prompt = [] if recipe.sample.prompts else ["--prompt", "YOUR PROMPT"]
        yield f"To try it: {shlex.join(['ds-train', 'sample', str(path), *prompt])}"
    if not (recipe.export or (out := recipe.run.path / "exports" / path.name).exists()):
        yield f"To export it: {shlex.join(['ds-train', 'export', str(path), str(out)])}"


def _title(source: IndexedSource, among: Sequence[IndexedSource]) -> str:
    is_repeated = sum(other.path == source.path for other in among) > 1
    return f"{source.path} ({source.name})" if is_repeated else source.path


def labelled(label: str, text: str) -> str:
    return f"{label:<11}{text}"


def _in_numeric_order(text: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(12), text)
