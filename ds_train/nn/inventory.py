"""A model's tensors as checkpoints name them: whole and unquantized, however a rank holds them."""

import math
from collections.abc import Callable

from torch import Tensor, nn

from ds_train.checkpoint.weights import stored_parameters, stored_tensors
from ds_train.nn.experts import STACKED, routed_experts
from ds_train.nn.quantization import quantized_weights

Shape = tuple[int, ...]


class Inventory:
    def __init__(
        self, model: nn.Module, shape_of: Callable[[Tensor], Shape] = lambda t: tuple(t.shape)
    ) -> None:
        self.quantized = quantized_weights(model)
        self.tensors = {
            name: tensor
            for name, tensor in stored_tensors(model).items()
            if name.rpartition(".")[0] not in self.quantized
        }
        """All the others."""
        self._exchanges = {
            f"{name}.{weight}": layer.exchange
            for name, layer in routed_experts(model).items()
            for weight in STACKED
            if layer.exchange
        }
        self.shapes = {name: shape_of(tensor) for name, tensor in self.tensors.items()}
        self.shapes |= {name: weight.shape for name, weight in self.quantized.items()}
        for name, exchange in self._exchanges.items():
            experts, *rest = self.shapes[name]
            self.shapes[name] = (experts * exchange.size, *rest)
        self.parameters = [n for n in stored_parameters(model) if n in self.tensors]
        self.parameters += self.quantized
        self.trained = [name for name, tensor in self.tensors.items() if tensor.requires_grad]
        self.frozen = set(self.parameters) - set(self.trained)

    def group_size(self, name: str) -> int:
        """Above 1, a rank's model has only its own experts of the tensor."""
        return self._exchanges[name].size if name in self._exchanges else 1

    def first_element(self, name: str) -> int:
        """Of those experts, in the whole tensor."""
        exchange = self._exchanges.get(name)
        return math.prod(self.shapes[name]) // exchange.size * exchange.rank if exchange else 0
