"""`torch.compile` for functions over packs, whose sizes are new at every call."""

from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
import torch.fx.experimental._config

# Sizes of 0 and 1 get graphs of their own, as does each kind of block. All share this one limit.
_MOST_GRAPHS = 64


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch._dynamo.config.recompile_limit = _MOST_GRAPHS
    torch._dynamo.config.specialize_float = True  # they are a model's constants
    # transformers' layers set and reset a global, which would break a recomputed block's graph.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    # Or sizes that are equal by chance in the first pack would be taken for one.
    torch.fx.experimental._config.use_duck_shape = False
    return torch.compile(function, dynamic=True)
