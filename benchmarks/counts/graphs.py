"""Stands in for Inductor's generated code: a compiled graph is counted instead of run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch import SymInt, Tensor, fx
from torch._guards import TracingContext, detect_fake_mode
from torch._inductor import compile_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_map

from . import rms_norm
from .counts import Counts
from .fusion import schedule
from .operators import cost_of, name_of, tensors_in
from .tally import META, Tally

FUSED = "fused kernels"


@contextmanager
def counted_compiler(device: str) -> Iterator[None]:
    """Inside it, `torch.compile` keeps its caller's settings, and fuses as for `device`."""
    counted = partial(
        compile_fx.compile_fx,
        inner_compile=partial(_Graph, device=device),
        decompositions=compile_fx.select_decomp_table() | rms_norm.DECOMPOSITIONS,
    )
    with (
        patch.object(compile_fx, "compile_fx", counted),
        # The caches of real runs must neither serve these graphs nor get them.
        torch._functorch.config.patch(enable_autograd_cache=False),
        # This pass would drop all the work behind an output that is on the meta device.
        torch._inductor.config.patch(joint_graph_constant_folding=False),
    ):
        yield


class _Sizes:
    """The values that one call gives to a graph's symbols."""

    def __init__(self, values: Sequence[tuple[sympy.Symbol, int]], shapes: ShapeEnv) -> None:
        known = {symbol: sympy.Integer(value) for symbol, value in values}
        # Symbols that were found to be equal have since been merged.
        self._evaluate = cache(lambda size: int(shapes.replace(sympy.S(size)).xreplace(known)))

    def of(self, size: Any) -> int:
        return self._evaluate(size.node.expr if isinstance(size, SymInt) else size)

    def made(self, value: Any) -> Any:
        """A traced value, as it is in this call."""
        if isinstance(value, Tensor):
            shape, strides = ([*map(self.of, each)] for each in (value.shape, value.stride()))
            return torch.empty_strided(shape, strides, dtype=value.dtype, device=META)
        return self.of(value) if isinstance(value, SymInt) else value


class _Graph:
    def __init__(
        self,
        graph: fx.GraphModule,
        inputs: Sequence[Any],
        device: str,
        is_backward: bool = False,
        is_inference: bool = False,
        **_: Any,
    ) -> None:
        self._shapes = detect_fake_mode(inputs).shape_env
        kind = {"is_backward": is_backward, "is_inference": is_inference}
        self._schedule = schedule(graph, inputs, device, **kind)
        self._inputs, self._outputs = list(inputs), _traced(graph.graph.output_node().args[0])
        if (context := TracingContext.try_get()) and context.output_strides is not None:
            context.output_strides += [None] * len(self._outputs)  # they stay as they were traced
        self._at = cache(self._count)
        self._boxed_call = True  # it takes its arguments as one list

    def __call__(self, arguments: list[Any]) -> list[Any]:
        sizes, costs = self._at(tuple(self._symbols(arguments)))
        for tally in _get_current_dispatch_mode_stack():
            if isinstance(tally, Tally):
                tally.notice_uploads(tensors_in(arguments))
                for name, counts in costs:
                    tally.add(name, counts)
        return [sizes.made(output) for output in self._outputs]

    def _symbols(self, arguments: list[Any]) -> Iterator[tuple[sympy.Symbol, int]]:
        for traced, given in zip(self._inputs, arguments, strict=True):
            is_tensor = isinstance(traced, Tensor)
            pairs = zip(traced.shape, given.shape, strict=True) if is_tensor else [(traced, given)]
            for size, value in pairs:
                if isinstance(size, SymInt) and size.node.expr.is_Symbol:
                    yield size.node.expr, value

    def _count(self, values: Any) -> tuple[_Sizes, list[tuple[str, Counts]]]:
        sizes, costs = _Sizes(values, self._shapes), []
        for launches, accesses in self._schedule.fused:
            moved = sum(
                itemsize * min(sizes.of(held), sizes.of(asked))
                for itemsize, held, asked in accesses
            )
            costs.append((FUSED, Counts(1, launches, other_bytes=moved)))
        with _disable_current_modes():
            for node in self._schedule.external:
                call = tree_map(sizes.made, _traced((node.args, dict(node.kwargs), node)))
                costs.append((name_of(node.target), cost_of(node.target, *call)))
        return sizes, costs


def _traced(nodes: Any) -> Any:
    return fx.node.map_arg(nodes, lambda node: node.meta["val"])
