"""A model of a step's time on GPUs. It is arithmetic, and no GPU's timings have tuned it.

It leaves out the links' latency, the frozen encoders and uneven routing.
"""

from collections import Counter
from dataclasses import dataclass

from ds_train.distributed import devices
from ds_train.distributed.choice import Choice
from ds_train.distributed.layout.memory import Estimator, MemoryEstimate
from ds_train.distributed.layout.traffic import expert_flow, zero_flows
from ds_train.distributed.layout.workload import Packing

UNKNOWN_TFLOPS, HOST_SECONDS_PER_BLOCK = 150, 0.004
_COMPILED, _EAGER = 0.5, 0.35  # the share of a GPU's peak that its kernels reach
_SELECTIVE = 0.5  # of a block's forward pass
_HOST_UPDATES_PER_SECOND = 3e9  # of offloaded parameters, by all ranks of a host


@dataclass(frozen=True)
class Prediction:
    packing: Packing
    sent: Counter[str]
    """Bytes for each GPU and step, by purpose."""
    working: float
    """The seconds that nothing overlaps: kernels, the experts' all-to-alls, a host's update."""
    waiting: float
    """Those of ZeRO's traffic."""
    flops: float
    """Of a step, as the log's `mfu` counts them."""
    tflops: float
    gpus: int

    @property
    def bounds(self) -> tuple[float, float]:
        """With all of ZeRO's traffic overlapped, and with none."""
        return max(self.working, self.waiting), self.working + self.waiting

    @property
    def seconds(self) -> float:
        return sum(self.bounds) / 2

    @property
    def mfu(self) -> float:
        return self.flops / self.seconds / self.gpus / self.tflops / 1e12


def predict(estimator: Estimator, need: MemoryEstimate) -> Prediction:
    gpus, choice, recipe, model = need.gpus, need.choice, estimator.recipe, need.meta_model
    packing = estimator.workload.packing(choice.micro_batch_tokens, gpus.count)
    has_reference = recipe.preference is not None
    flows = list(zero_flows(model.weights, need.config, gpus, packing.micro_batches, has_reference))
    tokens = estimator.workload.tokens_per_step / gpus.count
    exchange = expert_flow(need.exchanged * tokens / max(need.tokens, 1), choice.experts, gpus)
    sent = Counter[str]()
    for flow in (*flows, exchange):
        sent[flow.purpose] += round(flow.num_bytes)

    trained, blocks = model.count(True), estimator.num_blocks
    useful = lora_flops_share(trained, trained + model.count(False)) if recipe.lora else 1
    recomputed = _recomputed_share(choice, blocks) / 3  # a forward pass is a third of the count
    tflops = recipe.log.peak_tflops or devices.stated_tflops(gpus.name) or UNKNOWN_TFLOPS
    rate = tflops * 1e12 * (_COMPILED if choice.compile else _EAGER)
    kernels = packing.critical_work * estimator.flops_per_work * (useful + recomputed) / rate
    working = max(kernels, HOST_SECONDS_PER_BLOCK * blocks * packing.micro_batches)
    if sent["offloaded"]:
        working += model.count(True) / gpus.hosts / _HOST_UPDATES_PER_SECOND
    busiest = packing.critical_work * gpus.count / (packing.work or 1)  # over the mean GPU
    return Prediction(
        packing,
        +sent,
        working + exchange.seconds * busiest,
        sum(flow.seconds for flow in flows),
        packing.work * estimator.flops_per_work * useful,
        tflops,
        gpus.count,
    )


def lora_flops_share(trained: int, total: int) -> float:
    """A third of what a family counts is the weights' gradients, most of which LoRA leaves out."""
    return (2 + trained / total) / 3


def in_time(seconds: float) -> str:
    for unit, length, limit in (("s", 1, 100), ("min", 60, 120), ("h", 3600, 100)):
        if seconds < limit * length:
            return f"{seconds / length:.{2 if seconds < 10 * length else 3}g} {unit}"
    return f"{seconds / 86_400:,.1f} days"


def _recomputed_share(choice: Choice, blocks: int) -> float:
    full = min(choice.recompute.full, blocks)
    return (full + _SELECTIVE * min(choice.recompute.selective, blocks - full)) / max(blocks, 1)
