"""What each of its possible defaults would cost a step of `lumina/lora` on an H100, by counting."""

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.counts.micro_batch import count
from benchmarks.counts.plan import H100_GIB, Plan
from benchmarks.counts.stand_ins import StandIns, scratch_folder
from benchmarks.counts.tally import META, Tally
from ds_train.distributed.layout.shapes import RememberedShapes
from ds_train.nn.execution.transfer import to_device

# Each goes alone, so that the variants count the same images.
ONE_IMAGE = "train.micro_batch_tokens=1"
VARIANTS = {
    "as it ships": [],
    "full recomputation": ["train.activation_checkpointing=true"],
    "the pooled loss": ["flow.pooled_weight=1"],
}


def show(name: str, kernels: int, flops: float, num_bytes: float) -> None:
    print(f"{name:<26}{kernels:>8,} kernels{flops / 1e12:>8.1f} TFLOP{num_bytes / 1e9:>8.1f} GB")


def main() -> None:
    with scratch_folder() as folder, RememberedShapes():
        settings = [*StandIns(folder).overrides("lumina/lora"), ONE_IMAGE]
        for name, own in VARIANTS.items():
            plan = Plan.of("lumina/lora", [*settings, *own], 1, H100_GIB)
            batch, _ = plan.micro_batch(
                "cuda",
            )
            total, images = count(plan, batch, "cuda").total, plan.estimator.recipe.train.batch_size
            show(name, *(images * n for n in (total.kernels, total.large_flops, total.other_bytes)))

        with torch.no_grad(), FlopCounterMode(display=False) as flops, Tally() as tally:
            plan.estimator.meta_family.family.prepare(to_device(batch, META))
        counts = tally.total.kernels, flops.get_total_flops(), tally.total.other_bytes
        show("the encoders alone", *(images * each for each in counts))
        with Tally() as tally:
            average, weights = torch.empty(2, plan.need.meta_model.count(True), device=META)
            average.lerp_(weights, 0.05)
        show("the EMA alone", tally.total.kernels, 0, tally.total.other_bytes)


if __name__ == "__main__":
    main()
