"""The unified network, with the codes' position tables and a softmax for each alphabet."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds_train.families.unified.model.architecture import Architecture
from ds_train.families.unified.model.network import Branches, Stream, UnifiedNetwork
from ds_train.families.unified.modus.modalities.vocabulary import ModusVocabulary
from ds_train.nn.cross_entropy import Scores, score
from ds_train.nn.decoder import DecoderShape
from ds_train.nn.rows import take_rows


class CodePositions(nn.Module):
    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.empty(length, width))

    def forward(self, places: Tensor) -> Tensor:
        return take_rows(self.embedding, places)


def _in_fp32(hidden: Tensor, weight: Tensor) -> Tensor:
    """In bf16, neighbouring coordinates tie, and the first of them would always win."""
    return torch.cat([F.linear(hidden.float(), rows.float()) for rows in weight.split(16_384)], 1)


class AlphabetHead(nn.Linear):
    """One weight for all modalities, of which each token's loss reads only its alphabet's rows."""

    def __init__(self, width: int, size: int, vocabulary: ModusVocabulary) -> None:
        super().__init__(width, size, bias=False)
        self._text_size = vocabulary.text_size
        self._rows = [
            torch.from_numpy(ids - self._text_size) for ids in vocabulary.alphabets.values()
        ]

    def forward(  # type: ignore[override]
        self, hidden: Tensor, labels: Tensor | None, alphabet_sizes: Sequence[int]
    ) -> Scores | Tensor:
        if labels is None:
            return _in_fp32(hidden, self.weight)
        # Split first: the gradient of each lookup below is as large as the tensor that it reads.
        text, codes = self.weight.tensor_split([self._text_size])
        self._rows = [rows.to(hidden.device) for rows in self._rows]
        alphabets = [self.weight, text, *self._rows]
        groups = zip(
            alphabets, hidden.split(alphabet_sizes), labels.split(alphabet_sizes), strict=True
        )
        scores = [
            score(rows, take_rows(codes, alphabet) if number > 1 else alphabet, targets)
            for number, (alphabet, rows, targets) in enumerate(groups)
            if len(rows) or not number  # the first runs always, so that the weight has a gradient
        ]
        return Scores(*map(torch.cat, zip(*scores, strict=True)))


class ModusNetwork(UnifiedNetwork):
    def __init__(
        self,
        architecture: Architecture,
        shape: DecoderShape,
        branches: Branches,
        vocabulary: ModusVocabulary,
        tables: Mapping[str, int],
    ) -> None:
        super().__init__(
            architecture, shape, branches, partial(AlphabetHead, vocabulary=vocabulary)
        )
        for name, length in tables.items():
            self.add_module(f"{name}_pos_embed", CodePositions(length, shape.config.hidden_size))

    def embed_ids(self, stream: Stream) -> Tensor:
        hidden = super().embed_ids(stream)
        for name, (rows, places) in stream.tags.code_rows.items():
            hidden = hidden.index_add(0, rows, self.get_submodule(f"{name}_pos_embed")(places))
        return hidden

    def score(self, states: Tensor, stream: Stream) -> Scores | Tensor:
        scores = self.language_model.lm_head(states, stream.labels, stream.tags.alphabet_sizes)
        if stream.labels is None:
            return scores
        return scores._replace(loss=scores.loss * stream.tags.scales)
