"""Runs a small model for real, and compares what the profiler saw with the count."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch._C import DispatchKey
from torch._C._profiler import _ExperimentalConfig
from torch._inductor.codegen.cpp import CppScheduling
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from ds_train.distributed.trainable import build_trainable
from ds_train.families import load_family
from ds_train.nn.execution.compiling import Compiler
from ds_train.nn.execution.transfer import to_device

from .graphs import FUSED
from .micro_batch import count, trainer
from .operators import is_free
from .plan import H100_GIB, Plan

SMALL_RECIPES = ("lumina/tiny", "bagel/tiny")
_MATMULS = ("aten::mm", "aten::addmm", "aten::addmm_", "aten::bmm", "aten::baddbmm")
_FUSED_NAMES = ("cpp_fused", "triton_")


class Figures(NamedTuple):
    launches: int
    """Kernels on a GPU. On a CPU, calls of operators and of generated loops."""
    fused: int
    """Those of them that the compiler made."""
    matmul_flops: int


def check(names: Sequence[str], overrides: Sequence[str]) -> dict[str, Any]:
    device, results = "cuda" if torch.cuda.is_available() else "cpu", {}
    print(f"{f'counted / profiled on {device}':<28}", *(f"{key:>30}" for key in Figures._fields))
    for name in names or SMALL_RECIPES:
        for path, compiles in (("eager", "false"), ("compiled", "true")):
            counted, seen = compare(name, [*overrides, f"train.compile={compiles}"], device)
            cells = (f"{a:,} / {b:,}" for a, b in zip(counted, seen, strict=True))
            print(f"{f'{name} {path}':<28}", *(f"{cell:>30}" for cell in cells), flush=True)
            results[f"{name} {path}"] = {"counted": counted._asdict(), "profiled": seen._asdict()}
    return results


def compare(name: str, overrides: Sequence[str], device: str) -> tuple[Figures, Figures]:
    """The count, made for that type of device, and what the profiler sees on it."""
    precision = "bf16" if device == "cuda" else "fp32"
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"run.dir={folder}", f"train.precision={precision}", *overrides]
        plan = Plan.of(name, settings, 1, H100_GIB)
        batch, _ = plan.micro_batch(
            device,
        )
    torch._dynamo.reset()
    tally = count(plan, batch, device)
    total = tally.total
    launches = total.kernels if device == "cuda" else total.calls
    counted = Figures(launches, tally.by_name[FUSED].calls, total.large_flops + total.skinny_flops)
    torch._dynamo.reset()
    return counted, _profiled(_real_trainer(plan, batch, torch.device(device)), device)


def _real_trainer(plan: Plan, batch: Any, device: torch.device) -> Callable[[], None]:
    family = load_family(plan.estimator.recipe, None)
    family.load_encoders(device, plan.dtype)
    model = build_trainable(family, family.recipe.lora).to(device)
    for parameter in model.parameters():
        parameter.data = 0.02 * torch.randn_like(parameter, dtype=plan.dtype)
    with torch.no_grad():
        return trainer(plan, family, model, family.prepare(to_device(batch, device)), Compiler())


def _profiled(run: Callable[[], None], device: str) -> Figures:
    with ExitStack() as changes:
        if device == "cpu":  # each generated loop becomes a function that the profiler names
            changes.enter_context(torch._inductor.config.patch({"cpp.enable_kernel_profile": True}))
            changes.enter_context(patch.object(CppScheduling, "MAX_FUSED_KERNEL_ARGS_NUM", -1))
        run()
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if device == "cuda" else [])]
    overloads = _ExperimentalConfig(capture_overload_names=True)
    with profile(activities=activities, with_flops=True, experimental_config=overloads) as profiler:
        run()
        if device == "cuda":
            torch.cuda.synchronize()
    events = profiler.events()
    on_host = [each for each in events if each.device_type == DeviceType.CPU]
    launches = calls = list(_calls(each for each in on_host if each.cpu_parent is None))
    if device == "cuda":
        on_gpu = (each for each in events if each.device_type == DeviceType.CUDA)
        launches = [each for each in on_gpu if not each.is_user_annotation]
    return Figures(
        len(launches),
        sum(any(mark in each.name for mark in _FUSED_NAMES) for each in launches),
        sum(_flops(each) for each in calls if each.name in _MATMULS),
    )


def _flops(matmul: Any) -> int:
    if matmul.name == "aten::addmm_":  # the profiler has no formula for it
        _, (rows, depth), (_, columns), *_ = matmul.input_shapes
        return 2 * rows * depth * columns
    return matmul.flops


def _calls(events: Iterable[Any]) -> Iterator[Any]:
    """The outermost that have a kernel of their own, unlike `linear`, which only calls others."""
    for event in events:
        space, _, name = event.name.partition("::")
        packet = getattr(getattr(torch.ops, space), name, None) if name.isidentifier() else None
        if packet is not None and not _is_composite(op := _overload(packet, event)):
            yield from () if is_free(op) else [event]
            if name == "mul":  # a conjugate is first written out, by a call of its own
                yield from (each for each in event.cpu_children if each.name == "aten::clone")
        elif "cpp_fused" in event.name:
            yield event
        else:
            yield from _calls(event.cpu_children)


def _overload(packet: Any, event: Any) -> Any:
    return getattr(packet, event.overload_name or "default")


def _is_composite(operator: Any) -> bool:
    has = operator.has_kernel_for_dispatch_key
    return has(DispatchKey.CompositeImplicitAutograd) and not has(DispatchKey.CPU)
