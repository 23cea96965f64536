"""What the check has found, in the words that the terminal and the page share."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import yaml

from ds_train.checkpoint.pretrained import NeedsDownload, headers_only
from ds_train.commands.check.cluster import Cluster
from ds_train.commands.check.data import Data, Steps
from ds_train.commands.check.samples import by_reason
from ds_train.data.samples import Skipped
from ds_train.distributed.layout.advice import Remedy
from ds_train.distributed.layout.hardware import USABLE, in_bytes
from ds_train.distributed.layout.memory import MemoryEstimate
from ds_train.errors import UserError
from ds_train.nn.inventory import Inventory
from ds_train.redaction import redacted
from ds_train.trainer.start.point import StartingPoint
from ds_train.trainer.summary import (
    describe_choice,
    describe_data,
    describe_savings,
    describe_validation,
    labelled,
)


class Comparison(NamedTuple):
    lines: list[str]
    refusal: UserError | None = None
    """With which training would end."""


def compare_weights(start: StartingPoint, inventory: Inventory) -> Comparison:
    shapes, parameters, frozen = inventory.shapes, inventory.parameters, inventory.frozen
    try:
        if start.checkpoint:
            start.check_shapes(shapes)
            return Comparison([f"those of {start.checkpoint.path}", *start.describe_resuming()[1:]])
        with headers_only():
            _, lines = start.initial_weights(shapes, parameters, frozen)
    except NeedsDownload as reason:
        return Comparison([f"not compared with the model. {reason}"])
    except UserError as error:
        return Comparison(["would be refused, as the error below says"], error)
    return Comparison(lines or ["randomly initialised"])


_LISTED_REASONS = 8


def in_steps(steps: Steps) -> str:
    return f"{'' if steps.is_exact else 'about '}{steps.count:,}"


@dataclass(frozen=True)
class Report:
    data: Data
    num_read: int
    broken: list[Skipped]
    """Of the samples that were read in full."""
    need: MemoryEstimate
    reasons: list[str]
    """For what the `auto` settings have become."""
    precision: str
    encoders: dict[str, int]
    remedies: list[Remedy]
    weights: list[str]
    """What the run would start from."""
    disk: str
    cluster: Cluster | None
    """None where the estimate has gaps."""
    caveats: list[str]
    is_refused: bool

    @cached_property
    def recipe_text(self) -> str:
        values = redacted(self.need.zero.recipe.model_dump(mode="json"))
        return yaml.safe_dump(
            values, sort_keys=False, allow_unicode=True, default_flow_style=None, width=96
        )

    @cached_property
    def parts(self) -> list[tuple[str, int, int]]:
        """Each one's trained and frozen parameters."""
        meta_model = self.need.meta_model
        names = dict.fromkeys(weight.part for weight in meta_model.weights)
        rows = [
            (name, meta_model.count(True, name), meta_model.count(False, name)) for name in names
        ]
        if len(rows) > 1:
            rows.append(("total", meta_model.count(True), meta_model.count(False)))
        return rows + [(name, 0, count) for name, count in self.encoders.items()]

    @property
    def layout(self) -> str:
        zero, gpus = self.need.zero, self.need.gpus
        hosts = f", {gpus.per_host} to a host" if zero.hybrid_per_host else ""
        return (
            f"ZeRO-{zero.stage_on(gpus.count)} ({zero.path.name}) on {gpus.count:,} GPU(s) of "
            f"{gpus.gib:.4g} GiB{hosts}, {self.precision}"
        ) + describe_savings(zero.recipe, self.need.choice.experts)

    @property
    def verdict(self) -> str:
        need = self.need
        usable = f"the {in_bytes(need.gpus.room)} ({USABLE:.0%}) that a run can count on"
        if not need.fits:
            return f"It does not fit in {usable}."
        if not need.fits_host:
            return f"It fits a GPU's {usable.removeprefix('the ')}, but not the host's memory."
        return f"{'What is counted' if need.gaps else 'It'} fits in {usable}."

    @property
    def host_verdict(self) -> str:
        need, own = self.need, self.need.gpus.host_room
        total = f"A host with {need.gpus.per_host} GPU(s) needs {in_bytes(need.on_host)} for these"
        if need.on_host <= own:
            return f"{total}."
        whose = "its" if need.gpus.host_gib else "this machine's"
        way_out = " Checkpoints would be written without the copy, while training waits."
        return f"{total}, more than {whose} {in_bytes(own)}.{way_out if need.fits_host else ''}"

    @property
    def advice_title(self) -> str:
        need = self.remedies[0].need
        is_enough = need.fits and (need.fits_host or not need.gpus.host_gib)
        return "Any one of these would fit:" if is_enough else "No setting fits. The nearest is:"

    @property
    def advice(self) -> list[tuple[str, str]]:
        """What to add to the command, and what the run would then need."""
        rows = []
        for remedy in self.remedies:
            count = remedy.need.gpus.count
            gpus = [] if count == self.need.gpus.count else ["--gpus", str(count)]
            words = [*remedy.overrides, *gpus]
            rows.append((shlex.join(words) or "as it is", remedy.outcome))
        return rows

    @cached_property
    def length(self) -> Steps:
        return self.data.length()

    @property
    def batch(self) -> str:
        train = self.need.zero.recipe.train
        size = train.batch_size
        return f"{size:,} samples" if size else f"{train.batch_tokens:,} tokens"

    @property
    def packing(self) -> str:
        limit = self.need.choice.micro_batch_tokens
        packing = self.data.workload.packing(limit, self.need.gpus.count)
        empty = f", {packing.empty:.0%} of them empty" if packing.empty else ""
        return (
            f"{packing.micro_batches:.3g} micro-batch(es) per GPU and step{empty}, filled to "
            f"{packing.fill:.0%} of {limit:,} tokens, in the first {len(self.data.plans):,} step(s)"
        )

    @cached_property
    def skipped(self) -> list[list[Skipped]]:
        return by_reason([*self.data.survey.skipped, *self.broken])

    @property
    def num_skipped(self) -> int:
        return sum(map(len, self.skipped))

    @property
    def scope(self) -> str:
        data = self.data
        return (
            f"Of {data.planner.epoch_size:,} samples, {data.survey.num_drawn:,} were checked by "
            f"their index, and {self.num_read:,} read in full."
        )

    @property
    def findings(self) -> list[str]:
        """What needs the user's attention, in a line each."""
        need, found = self.need, [*self.caveats]
        if not need.fits:
            found.append(f"It needs about {in_bytes(need.on_gpu)} per GPU. {self.verdict}")
        if need.gaps:
            found.append("The memory estimate leaves parts out.")
        if need.on_host > need.gpus.host_room:
            found.append(self.host_verdict)
        found += self.cluster.findings if self.cluster else ()
        if self.skipped:
            found.append(
                f"{self.num_skipped:,} sample(s) would be skipped, such as {self.skipped[0][0]}"
            )
        if self.data.remarks:
            found.append("Some captions are blank or truncated.")
        if self.is_refused:
            found.insert(0, "Training would be refused, as the error at the end says.")
        return found or [f"None. It fits, in about {in_bytes(need.on_gpu)} per GPU."]

    def lines(self) -> Iterator[str]:
        yield from (labelled("" if n else "Findings", each) for n, each in enumerate(self.findings))
        yield ""
        width = max(len(row[0]) for row in [*self.parts, *self.need.items, *self.need.host_items])
        yield labelled("Model", f"{'':{width}} {'trained':>15} {'frozen':>15}")
        for name, trained, frozen in self.parts:
            yield labelled("", f"{name:{width}} {trained:>15,} {frozen:>15,}")
        for number, line in enumerate(self.weights):
            yield labelled("" if number else "Weights", line)
        yield ""
        yield from self._data_lines()
        yield ""
        if self.reasons:
            yield from describe_choice(self.reasons)
            yield ""
        yield from self._memory_lines(width)
        if self.cluster:
            yield ""
            yield from (labelled(*row) for row in self.cluster.rows)

    def _data_lines(self) -> Iterator[str]:
        data = self.data
        for line in describe_data(data.sources, data.survey):
            if not line.startswith("Skipped"):
                yield line
        yield from data.remarks
        yield from describe_validation(data.validation)
        per_epoch = in_steps(data.steps_per_epoch())
        yield labelled(
            "Run", f"{in_steps(self.length)} steps of {self.batch}; {per_epoch} per epoch"
        )
        yield labelled("Packing", self.packing)
        yield labelled("Skipped", f"{self.num_skipped or 'none'}. {self.scope}")
        for group in self.skipped[:_LISTED_REASONS]:
            yield labelled("", f"{len(group):,} such as {group[0]}")
        if (more := len(self.skipped) - _LISTED_REASONS) > 0:
            yield labelled("", f"and {more:,} more reason(s), which the page lists")

    def _memory_lines(self, width: int) -> Iterator[str]:
        need = self.need
        yield labelled("Memory", f"an estimate for {self.layout}")
        for name, size, is_offloaded in need.items:
            place = "  on the host" if is_offloaded else ""
            yield labelled("", f"{name:{width}} {in_bytes(size):>15}{place}")
        yield labelled("", f"{'per GPU':{width}} {in_bytes(need.on_gpu):>15}")
        yield from (labelled("Left out", gap) for gap in need.gaps)
        yield labelled("", self.verdict)
        if self.remedies:
            yield labelled("", self.advice_title)
        for change, outcome in self.advice:
            yield labelled("", f"  {change}")
            yield labelled("", f"      {outcome}")
        yield ""
        for number, (name, size, _) in enumerate(need.host_items):
            yield labelled("" if number else "Host", f"{name:{width}} {in_bytes(size):>15}")
        yield labelled("", self.host_verdict)
        yield labelled("Disk", self.disk)
