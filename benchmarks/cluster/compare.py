"""One recipe on one number of GPUs: the simulated step, beside what `check` expects of it."""

from collections.abc import Sequence

from benchmarks.counts.plan import H100_GIB, Plan
from benchmarks.counts.stand_ins import StandIns, scratch_folder
from ds_train.distributed.layout.hardware import GIB
from ds_train.distributed.layout.meta_model import META
from ds_train.distributed.layout.shapes import RememberedShapes
from ds_train.distributed.layout.speed import predict
from ds_train.errors import UserError

from . import fake, step


def simulate(name: str, gpus: int, overrides: Sequence[str]) -> tuple[str, float]:
    """A row of the table, and its larger error. It needs a process of its own."""
    size = (
        f"batch_size: {2 * gpus}" if name.startswith("llada2/") else f"batch_tokens: {gpus << 14}"
    )
    with scratch_folder() as folder, RememberedShapes():
        own = [*StandIns(folder).overrides(name), f"train={{steps: 1, compile: false, {size}}}"]
        plan = Plan.of(name, [*own, *overrides], gpus, H100_GIB)
        need, speed = plan.need, predict(plan.estimator, plan.need)
        if need.offloaded:
            raise UserError(f"{name} would offload on {gpus} GPU(s). Add deepspeed=zero3.")
        ranks = fake.join(gpus, need.gpus.per_host, META)
        found = step.measure(plan, ranks, round(speed.packing.micro_batches))
    sent, expected = sum(found.sent.values()), speed.sent.total()
    errors = expected / sent - 1 if sent else 0.0, need.on_gpu / found.peak - 1
    layout = f"{need.zero.path.stem}, experts {need.choice.experts}"
    return (
        f"| `{name}` | {gpus} | {layout} | {speed.packing.micro_batches:g} x {need.tokens:,} "
        f"| {sent / 1e9:,.1f} | {errors[0]:+.1%} | {found.peak / GIB:.1f} | {errors[1]:+.1%} "
        f"| {found.flops / 1e12:,.0f} | {found.calls:,} | {found.seconds:.1f} |"
    ), max(map(abs, errors))
