"""ds_train's own model, loader and loss in the bare loop. What is left is the engine's cost."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from benchmarks.speed.baselines.loop import DEVICE, Baseline, Step, our_steps, train
from ds_train.distributed.devices import reuse_freed_memory


class Bare(Baseline):
    def __init__(self, family: Any) -> None:
        super().__init__(family)
        family.load_encoders(DEVICE, self.dtype)
        with DEVICE:
            self.model = family.build_model()
        self.start_from_our_weights({})
        if DEVICE.type == "cpu":  # as the engine does, or this gain would hide its cost
            reuse_freed_memory()

    def collate(self, examples: list[Any]) -> Any:
        return self.family.collate(examples)

    def steps(self) -> Iterator[Step]:
        for step in our_steps(self.family):
            (whole,) = step.micro_batches
            yield Step(whole.batch, len(whole.tokens), sum(whole.tokens))

    def losses(self, batch: Any) -> Iterator[Tensor]:
        with torch.no_grad():
            inputs = self.family.prepare(batch)
        counts = self.family.counts(batch)
        weights, sums = (
            self.family.loss_weights(counts),
            self.family.losses(self.model, inputs).sums,
        )
        yield sum(weights[term] / counts[term] * sums[term] for term in sums if counts[term])


if __name__ == "__main__":
    train(Bare)
