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

    def own_names(self, ours: Collection[str]) -> dict[str, str]:
        """By their names in the layout, before any are fused or split."""
        return renamed({name: name for name in ours}, self.names)

    def own_adapters(
        self, theirs: Mapping[str, Adapter], ours: Collection[str], missing_gain: float
    ) -> dict[str, Adapter]:
        """The inverse of `adapters`. `ours` names the model's tensors."""
        regrouped = KeyMap(split=self.joined, joined=self.split).adapters(theirs, missing_gain)
        names = self.own_names(ours)
        return {names[f"{n}.weight"].removesuffix(".weight"): a for n, a in regrouped.items()}

    def adapters(self, ours: Mapping[str, Adapter], missing_gain: float = 1) -> dict[str, Adapter]:
        by_weight = renamed({f"{layer}.weight": each for layer, each in ours.items()}, self.names)
        adapters = {name.removesuffix(".weight"): each for name, each in by_weight.items()}
        if fusion := self.split:
            for parent in fusion.parents(adapters, [fusion.whole]):
                parts = _split(adapters.pop(f"{parent}.{fusion.whole}"), [*fusion.parts.values()])
                adapters |= zip((f"{parent}.{part}" for part in fusion.parts), parts, strict=True)
        if fusion := self.joined:
            for parent in fusion.parents(adapters, fusion.parts):
                found = [adapters.pop(f"{parent}.{part}", None) for part in fusion.parts]
                joined = _joined(found, [*fusion.parts.values()], missing_gain)
                adapters[f"{parent}.{fusion.whole}"] = joined
        return adapters


def _split(whole: Adapter, sizes: list[int]) -> list[Adapter]:
    gains = [None] * len(sizes) if whole.gain is None else whole.gain.split(sizes)
    return [Adapter(whole.down, *pair) for pair in zip(whole.up.split(sizes), gains, strict=True)]


def _joined(parts: list[Adapter | None], sizes: list[int], missing_gain: float) -> Adapter:
    """Their ranks add up, and each fills its own rows. Parts that were split share theirs again."""
    present, pairs = list(filter(None, parts)), list(zip(parts, sizes, strict=True))
    gain = None
    if any(each.gain is not None for each in present):
        gains = ((a.gain if a else None, rows) for a, rows in pairs)
        gain = torch.cat([torch.full([n], missing_gain) if g is None else g for g, n in gains])
    down = present[0].down
    if all(each.down.equal(down) for each in present):
        ups = [a.up if a else torch.zeros(rows, len(down)) for a, rows in pairs]
        return Adapter(down, torch.cat(ups), gain)
    ups = [a.up if a else torch.empty(rows, 0) for a, rows in pairs]
    return Adapter(torch.cat([each.down for each in present]), torch.block_diag(*ups), gain)
