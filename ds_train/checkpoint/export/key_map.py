"""How a model's tensors are named and grouped elsewhere. One table serves weights and adapters."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch

from ds_train.checkpoint.lora import Adapter
from ds_train.checkpoint.weights import LazyTensor, Weights, renamed


@dataclass(frozen=True)
class Fusion:
    """Linear layers that one side keeps apart, and the other as the rows of one."""

    whole: str
    parts: Mapping[str, int]
    """The rows of each, in order. Names are those of siblings, after the renaming."""
    within: str = ""
    """How the names start to which it applies."""

    def parents(self, layers: Collection[str], names: Collection[str]) -> list[str]:
        split = (layer.rpartition(".") for layer in layers if layer.startswith(self.within))
        return list(dict.fromkeys(parent for parent, _, name in split if name in names))


@dataclass(frozen=True)
class KeyMap:
    names: Mapping[str, str] = field(default_factory=dict)
    """Regular expressions and their replacements, applied in order."""
    split: Fusion | None = None
    joined: Fusion | None = None

    def weights(self, ours: Weights) -> dict[str, LazyTensor]:
        weights = renamed(ours, self.names)
        for kind in (".weight", ".bias"):
            layers = [name.removesuffix(kind) for name in weights if name.endswith(kind)]
            if fusion := self.split:
                for parent in fusion.parents(layers, [fusion.whole]):
                    whole = weights.pop(f"{parent}.{fusion.whole}{kind}")
                    names = [f"{parent}.{part}{kind}" for part in fusion.parts]
                    weights |= zip(names, whole.split_rows([*fusion.parts.values()]), strict=True)
            if fusion := self.joined:
                for parent in fusion.parents(layers, fusion.parts):
                    parts = [weights.pop(f"{parent}.{part}{kind}") for part in fusion.parts]
                    weights[f"{parent}.{fusion.whole}{kind}"] = LazyTensor.stack_rows(parts)
        return weights

    def adapters(self, ours: Mapping[str, Adapter]) -> dict[str, Adapter]:
        by_weight = renamed({f"{layer}.weight": each for layer, each in ours.items()}, self.names)
        adapters = {name.removesuffix(".weight"): each for name, each in by_weight.items()}
        if fusion := self.split:
            for parent in fusion.parents(adapters, [fusion.whole]):
                down, up = adapters.pop(f"{parent}.{fusion.whole}")
                for part, rows in zip(
                    fusion.parts, up.split([*fusion.parts.values()]), strict=True
                ):
                    adapters[f"{parent}.{part}"] = Adapter(down, rows)
        if fusion := self.joined:
            for parent in fusion.parents(adapters, fusion.parts):
                found = {part: adapters.pop(f"{parent}.{part}", None) for part in fusion.parts}
                # Their ranks add up, and each fills its own rows. A part without one has rank 0.
                ups = [a.up if a else torch.empty(fusion.parts[p], 0) for p, a in found.items()]
                down = torch.cat([adapter.down for adapter in found.values() if adapter])
                adapters[f"{parent}.{fusion.whole}"] = Adapter(down, torch.block_diag(*ups))
        return adapters
