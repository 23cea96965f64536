"""Builds a family's model inside a DeepSpeed engine. Its weights are filled in afterwards."""

from typing import Any

import deepspeed
import torch
import torch._dynamo  # libraries import it late, which fails while zero.Init patches Tensor

from ds_train.engine.blocks import adapt_block
from ds_train.engine.internals import Engine, keep_weights_whole, remember_walks
from ds_train.engine.trainable import build_trainable
from ds_train.family import Family
from ds_train.recipe.zero import offloads_weights


def build_engine(family: Family[Any], config: dict[str, Any]) -> Engine:
    """The optimizer has one group per trained part, with its name under `part`."""
    recipe = family.recipe
    is_stage_3 = config["zero_optimization"]["stage"] == 3
    torch.manual_seed(recipe.run.seed)  # buffers are not broadcast, so ranks must build alike
    with deepspeed.zero.Init(config_dict_or_path=config, enabled=is_stage_3):
        model, trained = build_trainable(family)
    for module in model.modules():
        if isinstance(module, family.blocks):
            adapt_block(module, recipe.train, is_stage_3)

    optimizer = torch.optim.AdamW(
        [{"params": parameters, "part": part} for part, parameters in trained.items()],
        betas=recipe.optimizer.betas,
        eps=recipe.optimizer.eps,
        weight_decay=recipe.optimizer.weight_decay,
        fused=True,
    )
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    if is_stage_3:
        remember_walks(model)
        if engine.world_size == 1 and not offloads_weights(config):
            keep_weights_whole(engine)
    return engine
