"""Takes a graph through Inductor as far as its scheduler, which decides the kernels."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import sympy
import torch
from torch import Tensor, fx
from torch._guards import detect_fake_mode
from torch._inductor import compile_fx, ir, scheduler
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensor

H100 = DeviceProperties(
    type="cuda",
    index=0,
    multi_processor_count=132,
    cc=90,
    major=9,
    regs_per_multiprocessor=65_536,
    max_threads_per_multi_processor=2048,
    warp_size=32,
)


class Fused(NamedTuple):
    launches: int
    accesses: list[tuple[int, sympy.Expr, sympy.Expr]]
    """For each buffer that it reads or writes: the bytes of an element, the elements that it
    holds, and those that the kernel asks for. The smaller number moves."""


class Schedule(NamedTuple):
    fused: list[Fused]
    external: list[fx.Node]
    """Matmuls, attention, and the operators that Inductor leaves to ATen."""


def schedule(graph: fx.GraphModule, inputs: Sequence[Any], device: str, **kind: bool) -> Schedule:
    """`graph` is on the meta device. `kind` holds `is_backward` and `is_inference`."""
    target = torch.device("cuda", 0) if device == "cuda" else torch.device(device)
    inputs = _move(graph, inputs, target)
    compile_fx.view_to_reshape(graph)
    fake_mode = detect_fake_mode(inputs)
    with V.set_fake_mode(fake_mode), DebugContext(), _with_an_h100():
        with torch.no_grad():
            compile_fx.fake_tensor_prop(graph, inputs)
        compile_fx._recursive_record_original_output_strides(graph)
        compile_fx._recursive_post_grad_passes(graph, is_inference=kind["is_inference"])
        lowering = GraphLowering(graph, inputs, fake_mode.shape_env, **kind)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*inputs)
            return _read(scheduler.Scheduler(lowering.operations).nodes)


def _move(graph: fx.GraphModule, inputs: Sequence[Any], device: torch.device) -> list[Any]:
    """Autograd cannot run on a device that is absent, so only its finished graphs move there."""

    def moved(value: Any) -> Any:
        if isinstance(value, torch.device) and value.type == "meta":
            return device
        if isinstance(value, Tensor) and value.device.type == "meta":
            with value.fake_mode:
                shape, strides = value.shape, value.stride()
                return torch.empty_strided(shape, strides, dtype=value.dtype, device=device)
        return value

    for node in graph.graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), moved)
    graph.recompile()
    return list(map(moved, inputs))


@contextmanager
def _with_an_h100() -> Iterator[None]:
    real = DeviceProperties.create
    with (
        patch.object(DeviceProperties, "create", lambda at: real(at) if at.type == "cpu" else H100),
        patch.object(scheduler, "has_triton", lambda: True),
        patch.object(GraphLowering, "add_device_info", lambda *_: None),
        patch.object(torch.cuda, "get_device_capability", lambda *_: (H100.major, 0)),
        # These methods' own bindings would switch to the absent device first.
        patch.object(FakeTensor, "__invert__", Tensor.bitwise_not),
        patch.object(FakeTensor, "copy_", lambda *args: torch.ops.aten.copy_(*args)),
    ):
        yield


def _read(nodes: Sequence[scheduler.BaseSchedulerNode]) -> Schedule:
    found = Schedule([], [])
    for node in nodes:
        if isinstance(node, scheduler.ExternKernelSchedulerNode):
            if not isinstance(node.node, ir.MultiOutput | ir.AssertScalar):
                found.external.append(node.node.fx_node)
        elif not isinstance(node, scheduler.NopKernelSchedulerNode):
            found.fused.append(Fused(_launches(node), _accesses(node)))
    return found


def _launches(node: scheduler.BaseSchedulerNode) -> int:
    if isinstance(node, scheduler.FusedMixOrderReductions):  # ATen finishes the columns' sums
        return 1 + sum(each.is_reduction() for each in node.node2.get_nodes())
    return 1


def _accesses(node: scheduler.BaseSchedulerNode) -> list[tuple[int, sympy.Expr, sympy.Expr]]:
    members = node.get_nodes()
    outputs = {output.get_name(): output for each in members for output in each.get_outputs()}
    read: dict[str, dict[Any, sympy.Expr]] = defaultdict(dict)
    written: dict[str, sympy.Expr] = {}
    for member in members:
        steps = sympy.prod([size for sizes in member.get_ranges() for size in sizes])
        for access in member.read_writes.reads:
            if access.name not in outputs and not isinstance(access, scheduler.WeakDep):
                read[access.name][access] = steps
        for access in member.read_writes.writes:
            output = outputs[access.name]
            if output.get_mutations() or any(user.node not in members for user in output.users):
                written[access.name] = steps
    asked = [(name, sum(loads.values())) for name, loads in read.items()] + list(written.items())
    buffers = ((V.graph.get_buffer(name), steps) for name, steps in asked)
    return [(b.get_dtype().itemsize, _plain(b.get_numel()), _plain(n)) for b, n in buffers]


def _plain(size: sympy.Expr) -> sympy.Expr:
    """In the symbols of the graph's inputs alone."""
    return V.graph.sizevars.remove_precomputed_replacements(sympy.sympify(size))
