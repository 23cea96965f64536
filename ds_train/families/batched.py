"""What the bundled families share in generation: continuous batching, on any number of ranks."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from torch import nn

from ds_train.family import Family, RecipeT
from ds_train.generation.batching import AnyRank, Decoding, Serve, alone, run_batched
from ds_train.generation.prompts import Output, Prompt

T = TypeVar("T")


class BatchedFamily(Family[RecipeT]):
    is_batched = True

    @abstractmethod
    def decoding(self, prompt: Prompt, seed: int) -> Decoding[Output]: ...

    @abstractmethod
    def server(self, model: nn.Module, any_rank: AnyRank) -> Serve:
        """It calls a branch of the model, such as a vision tower, on all ranks or on none."""

    def generate(self, model: nn.Module, prompts: Sequence[Prompt]) -> Sequence[Output]:
        return list(self.generate_share(model, prompts, alone))

    def generate_share(
        self, model: nn.Module, prompts: Iterable[Prompt], any_rank: AnyRank
    ) -> Iterator[Output]:
        default = self.recipe.sample.seed
        decodings = (self.decoding(p, default if p.seed is None else p.seed) for p in prompts)
        return self.run(model, decodings, any_rank)

    def run(
        self, model: nn.Module, decodings: Iterable[Decoding[T]], any_rank: AnyRank = alone
    ) -> Iterator[T]:
        settings, serve = self.recipe.sample, self.server(model, any_rank)
        return run_batched(decodings, serve, settings.batch_size, settings.batch_tokens, any_rank)
