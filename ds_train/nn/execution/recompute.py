"""Ways for a block to hold fewer activations between its forward and its backward pass."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from ds_train.nn.execution.transfer import copy_stream

Forward = Callable[..., Tensor]
_MATMULS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
_SMALLEST_OFFLOADED = 2**16  # elements. Smaller tensors are indices and tables that blocks share

# The compiler tells whoever uses selective checkpointing to keep in-place operators out of it.
# Compiled blocks have none, and their gradients are tested against the eager ones.
logging.getLogger("torch._higher_order_ops.wrap").addFilter(
    lambda record: "context_fn is passed" not in record.getMessage()
)


def recomputing(forward: Forward, is_selective: bool) -> Forward:
    contexts = partial(create_selective_checkpoint_contexts, _policy)
    options: dict[str, Any] = {"context_fn": contexts} if is_selective else {}

    def recomputed(*args: Any, **kwargs: Any) -> Tensor:
        # The reentrant form silently loses gradients when a block's input needs none.
        return checkpoint(forward, *args, use_reentrant=False, **options, **kwargs)

    return recomputed


def _policy(_context: Any, operation: Any, *args: Any, **_: Any) -> CheckpointPolicy:
    """Keeps what is costly for its size: attention, and matmuls that do not widen their input."""
    if operation in _MATMULS:
        inputs, outputs = args[-1].shape
        is_kept = outputs <= inputs
    elif "quantized_linear" in str(operation):
        is_kept = args[1].shape[-2] <= args[0].shape[1] and args[1].ndim == 2
    else:
        is_kept = "attention" in str(operation) or "varlen_attn" in str(operation)
    return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE


def offloading(forward: Forward, block: nn.Module) -> Forward:
    """What the block keeps for its backward pass waits in the host's memory."""

    def offloaded(*args: Any, **kwargs: Any) -> Tensor:
        weights = {each.untyped_storage().data_ptr() for each in block.parameters()}

        def pack(tensor: Tensor) -> Callable[[], Tensor]:
            is_weight = tensor.untyped_storage().data_ptr() in weights
            if is_weight or tensor.numel() < _SMALLEST_OFFLOADED or not tensor.is_contiguous():
                kept = tensor if tensor.is_leaf else tensor.detach()  # or it would hold its graph
                return lambda: kept
            return _on_host(tensor)

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda restore: restore()):
            return forward(*args, **kwargs)

    return offloaded


def _on_host(tensor: Tensor) -> Callable[[], Tensor]:
    device, tensor = tensor.device, tensor.detach()
    if device.type != "cuda":
        return tensor.clone().detach
    copy, stream = (
        torch.empty_like(tensor, device="cpu", pin_memory=True),
        copy_stream(device, "to the host"),
    )
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):  # beside the next block's work
        copy.copy_(tensor, non_blocking=True)
    tensor.record_stream(stream)
    has_arrived = stream.record_event()

    def restore() -> Tensor:
        torch.cuda.current_stream(device).wait_event(has_arrived)
        return copy.to(device, non_blocking=True)

    return restore
