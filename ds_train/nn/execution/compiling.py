"""`torch.compile` for functions over packs, whose sizes are new at every call."""

import logging
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
import torch.fx.experimental._config

from ds_train.errors import first_line

Function = Callable[..., Any]
logger = logging.getLogger(__name__)
# Sizes of 0 and 1 get graphs of their own, as does each kind of block. All share this one limit.
_MOST_GRAPHS = 64


class Compiler:
    """Once it has failed on one function, all of its functions run eagerly."""

    def __init__(self) -> None:
        self.has_failed = False

    def compile(self, function: Function, eager: Function | None = None) -> Function:
        """`eager` runs in its place after a failure: by default, the function itself."""
        _configure()
        fast = torch.compile(function, dynamic=True)

        def call(*args: Any, **kwargs: Any) -> Any:
            if not self.has_failed:
                try:
                    return fast(*args, **kwargs)
                except torch._dynamo.exc.TorchDynamoException as error:
                    self.has_failed = True
                    cause = first_line(getattr(error, "inner_exception", error))
                    logger.warning(f"Compiling failed, so training goes on eagerly: {cause}")
            return (eager or function)(*args, **kwargs)

        return call


def _configure() -> None:
    torch._dynamo.config.recompile_limit = _MOST_GRAPHS
    torch._dynamo.config.specialize_float = True  # they are a model's constants
    # transformers' layers set and reset a global, which would break a recomputed block's graph.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    # Or sizes that are equal by chance in the first pack would be taken for one.
    torch.fx.experimental._config.use_duck_shape = False
    torch._dynamo.config.force_nn_module_property_static_shapes = False  # as LoRA dropout's are not
    # A failure in the middle of the backward pass would come too late to do without the compiler.
    torch._functorch.config.force_non_lazy_backward_lowering = True
