"""Builds a model that would not fit as its family makes it, so its parameters take memory last."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ds_train.distributed.trainable import adaptable_layers, block_prefixes, build_trainable
from ds_train.errors import UserError
from ds_train.family import Family
from ds_train.nn.experts import STACKED, Exchange, RoutedExperts, routed_experts
from ds_train.nn.lora import LoraLinear
from ds_train.nn.quantization import QuantizedLinear, QuantizedWeight
from ds_train.recipe.option_schema import LoraSection, Quantization

Prepare = Callable[[str, nn.Parameter], None]


def build_shapes(
    family: Family[Any], settings: LoraSection | None, exchange: Exchange | None = None
) -> nn.Module:
    """Its parameters are on the meta device, as this rank will hold them. Its buffers are real."""
    hook: Any = _on_meta  # PyTorch uses what it returns, though its annotation says otherwise
    with nn.modules.module.register_module_parameter_registration_hook(hook):
        model = build_trainable(family, settings)
    if exchange:
        _split_experts(model, exchange)
    if settings and settings.quantize:
        _quantize_frozen(model, family, settings.quantize)
    return model


def allocate(model: nn.Module, dtype: torch.dtype, prepare: Prepare = lambda *_: None) -> None:
    """On the default device. Inside `zero.Init`, each is partitioned before the next is made."""
    made: dict[nn.Parameter, nn.Parameter] = {}  # so that tied ones stay so
    for name, shape in list(model.named_parameters(remove_duplicate=False)):
        if shape not in made:
            made[shape] = _Allocated(name, shape, dtype, prepare).parameter
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, made[shape])


class _Allocated(nn.Module):
    """`zero.Init` partitions a module's parameters when its constructor returns."""

    def __init__(self, name: str, like: nn.Parameter, dtype: torch.dtype, prepare: Prepare) -> None:
        super().__init__()
        values = torch.zeros(like.shape, dtype=dtype if like.is_floating_point() else like.dtype)
        self.parameter = nn.Parameter(values, like.requires_grad)
        prepare(name, self.parameter)


def _on_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter:
    if parameter.is_meta:  # a tied one
        return parameter
    return nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)


def _split_experts(model: nn.Module, exchange: Exchange) -> None:
    if not (layers := routed_experts(model)):
        raise UserError("parallel.experts: the model has no routed experts. Set it to 1.")
    for layer in layers.values():
        if layer.num_experts % exchange.size:
            raise UserError(
                f"parallel.experts ({exchange.size}) must divide the {layer.num_experts} experts "
                "of a layer. Set it to a number that does, or to auto."
            )
        layer.keep_own_share(exchange)


def _quantize_frozen(model: nn.Module, family: Family[Any], kind: Quantization) -> None:
    """As in QLoRA, the embeddings and the head, which lie outside the blocks, stay as they are."""
    blocks, plain = block_prefixes(model, family), set(adaptable_layers(model))
    for name, module in list(model.named_modules()):
        if not name.startswith(blocks):
            continue
        if isinstance(module, nn.Linear) and name in plain and not module.weight.requires_grad:
            model.set_submodule(name, QuantizedLinear(module, kind))
        elif isinstance(module, LoraLinear | RoutedExperts):
            for attribute in STACKED if isinstance(module, RoutedExperts) else ("weight",):
                if not (weight := getattr(module, attribute)).requires_grad:
                    delattr(module, attribute)
                    module.add_module(attribute, QuantizedWeight(weight, kind))
