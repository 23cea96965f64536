"""The model and its encoders as shapes alone, on the meta device."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from ds_train.checkpoint.weights import stored_parameters
from ds_train.distributed.trainable import build_trainable, part_of
from ds_train.errors import UserError
from ds_train.family import EncoderUse, Family
from ds_train.recipe.option_schema import LoraSection

META = torch.device("meta")


class Weight(NamedTuple):
    numel: int
    part: str
    is_trained: bool
    unit: str
    """What ZeRO-3 gathers it with: its block, or else its layer."""


@dataclass(frozen=True)
class MetaModel:
    model: nn.Module
    weights: list[Weight]

    @classmethod
    def of(cls, family: Family[Any], lora: LoraSection | None, dtype: torch.dtype) -> "MetaModel":
        with META:
            model, _ = build_trainable(family, lora)
        units: dict[nn.Parameter, str] = {}
        for name, module in model.named_modules():  # a block comes before its layers
            for parameter in module.parameters(recurse=isinstance(module, family.blocks)):
                units.setdefault(parameter, name)
        weights = [
            Weight(each.numel(), part_of(family, name, lora), each.requires_grad, units[each])
            for name, each in stored_parameters(model).items()
        ]
        for parameter in model.parameters():  # DeepSpeed leaves the buffers as they are
            parameter.data = parameter.data.to(dtype)
        return cls(model, weights)

    @property
    def num_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.model.parameters())

    def count(self, is_trained: bool, part: str | None = None) -> int:
        return sum(
            each.numel
            for each in self.weights
            if each.is_trained == is_trained and part in (None, each.part)
        )


class MetaFamily:
    """Turns a family's frozen encoders into shapes, after which it can no longer train."""

    def __init__(self, family: Family[Any], use: EncoderUse, dtype: torch.dtype) -> None:
        self.family = family
        self.encoders: dict[str, int] = {}
        """The parameters of each."""
        self.refusal: UserError | None = None
        """With which training would fail to load them."""
        self.gap = ""
        try:
            for name, encoder in family.sketch_encoders_for(use, dtype).items():
                self.encoders[name] = sum(each.numel() for each in encoder.parameters())
        except UserError as error:
            self.refusal, self.gap = error, "an encoder could not be opened."
        has_encoders = type(family).load_encoders is not Family.load_encoders
        if has_encoders and type(family).sketch_encoders is Family.sketch_encoders:
            self.gap = "the family has no sketch_encoders."
