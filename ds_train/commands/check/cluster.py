"""What a run takes of all its GPUs and hosts, how fast it would be, and what would be faster."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from rich.filesize import decimal

from ds_train.distributed.layout.advice import Recommendation, recommend
from ds_train.distributed.layout.hardware import in_bytes
from ds_train.distributed.layout.memory import Estimator, MemoryEstimate
from ds_train.distributed.layout.speed import Prediction, in_time, predict

_PURPOSES = {
    "gathered": "of weights",
    "reduced": "of gradients",
    "exchanged": "of tokens to experts",
    "offloaded": "to and from the host",
}
_NOTABLY_IDLE = 0.1


@dataclass(frozen=True)
class Cluster:
    need: MemoryEstimate
    speed: Prediction
    better: Recommendation | None
    num_steps: int
    checkpoint_bytes: int
    download_bytes: int

    @classmethod
    def of(
        cls, estimator: Estimator, need: MemoryEstimate, checkpoint_bytes: int, download_bytes: int
    ) -> "Cluster":
        speed, steps = predict(estimator, need), estimator.workload.num_steps
        better = recommend(estimator, need, speed) if need.gpus.count > 1 else None
        return cls(need, speed, better, steps, checkpoint_bytes, download_bytes)

    @property
    def findings(self) -> Iterator[str]:
        train, count, idle = self.need.zero.recipe.train, self.need.gpus.count, self._idle
        if idle >= max(_NOTABLY_IDLE * count, 1):
            key = "train.batch_size" if train.batch_size else "train.batch_tokens"
            yield (
                f"{idle:,} of the {count:,} GPUs get no sample in a step. Raise {key}, which "
                "changes the run, or use fewer GPUs."
            )
        if self.better and self.need.fits:
            gain = self.speed.seconds / self.better.speed.seconds
            yield f"Another layout is predicted to be {gain:.1f} times as fast: see Faster."

    @property
    def rows(self) -> Iterator[tuple[str, str]]:
        """Each with its label, if it begins a subject."""
        need, speed, gpus = self.need, self.speed, self.need.gpus
        yield "Cluster", f"{gpus.count:,} GPU(s) on {gpus.hosts:,} host(s), {self._idle:,} idle"
        yield "", f"host memory in all: {in_bytes(need.on_host * gpus.hosts)}"
        disk = f"disk in all: {decimal(self.checkpoint_bytes + self.download_bytes)}"
        if self.download_bytes:
            disk += f", with about {decimal(self.download_bytes)} for the published weights"
        yield "", disk
        if speed.sent:
            parts = (f"{decimal(size)} {_PURPOSES[kind]}" for kind, size in speed.sent.items())
            yield "Traffic", f"each GPU sends {decimal(speed.sent.total())} in a step"
            yield "", ", ".join(parts)
        links, (least, most) = gpus.links, map(in_time, speed.bounds)
        yield "Speed", f"a model, not a measurement, for GPUs of {speed.tflops:g} TFLOP/s"
        if speed.sent:
            between = f"{links.gpu:g} GB/s between GPUs, {links.network:g} to the network"
            yield "", f"with {between} and {links.pcie:g} to the host"
        yield "", self._outcome(speed)
        if least != most:
            yield "", f"a step takes {least} if all of ZeRO's traffic overlaps, {most} if none does"
        if better := self.better:
            yield "Faster" if need.fits else "Layout", shlex.join(better.remedy.overrides)
            yield "", f"    {better.remedy.outcome}; {self._outcome(better.speed)}"
        elif need.fits and gpus.count > 1:
            yield "", "no other layout is predicted to be much faster"

    @property
    def _idle(self) -> int:
        return round(self.speed.packing.idle_gpus)

    def _outcome(self, speed: Prediction) -> str:
        whole = in_time(speed.seconds * self.num_steps)
        return f"{in_time(speed.seconds)} a step, {speed.mfu:.0%} MFU, {whole} for the run"
