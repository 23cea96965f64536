"""A linear layer with a low-rank adapter. Its parameters have the names that peft's files use."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class _Up(nn.Linear):
    """The sum is made in `forward`, because ZeRO-3 gathers the weight only for that call."""

    def forward(self, low: Tensor, onto: Tensor) -> Tensor:  # type: ignore[override]
        if torch.compiler.is_compiling():
            # Inductor keeps a 16-bit `addmm`, which copies `onto` first. It fuses this sum into
            # whatever reads it.
            return onto + F.linear(low, self.weight)
        return torch.addmm(onto, low, self.weight.T)


class LoraLinear(nn.Module):
    """The scale applies to the narrow rows, and the matmul itself adds the wide ones.

    Scaling and adding the wide rows apart, as peft does, would read and write them twice more.
    """

    def __init__(self, layer: nn.Linear, rank: int, scale: float) -> None:
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.weight, self.bias, self.scale = layer.weight, layer.bias, scale
        self.lora_A = nn.Linear(layer.in_features, rank, bias=False)
        self.lora_B = _Up(rank, layer.out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features)
        low = self.lora_A(rows)  # [rows, rank]
        if self.scale != 1:
            low = low * self.scale
        output = self.lora_B(low, F.linear(rows, self.weight, self.bias))
        return output.view(*x.shape[:-1], self.out_features)
