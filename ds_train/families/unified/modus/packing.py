"""A unified pack, with each token's and each image's modality."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_train.families.unified.data.packing import Batch, Packer
from ds_train.families.unified.data.segments import Gap, Latents, Segment, Text
from ds_train.families.unified.modus.modalities.vocabulary import ModusVocabulary
from ds_train.families.unified.modus.recipe.registry import TEXT, ModalitySection
from ds_train.nn.decoder import joined

WHOLE_VOCABULARY, TEXT_ALPHABET = 0, 1  # the codebooks' alphabets follow


@dataclass(frozen=True)
class ModalText(Text):
    modality: str = TEXT
    first_place: int = -1
    """Of its first id among the modality's codes, where the start marker has -1."""


class Tags(NamedTuple):
    """A stream's outputs are sorted by alphabet, and its labels count within theirs."""

    code_rows: dict[str, tuple[Tensor, Tensor]]
    """For each position table: rows of the ids, and their places in it."""
    alphabet_sizes: list[int]
    """How many outputs each alphabet has."""
    scales: Tensor  # [outputs]
    modality_of_output: Tensor  # [outputs]
    modality_of_image: Tensor  # [images]


def position_tables(modalities: Mapping[str, ModalitySection]) -> dict[str, int]:
    return {name: m.length for name, m in modalities.items() if m.length and m.position_table}


@dataclass(frozen=True)
class ModusPacker(Packer):
    modalities: Mapping[str, ModalitySection] = field(kw_only=True)
    vocabulary: ModusVocabulary = field(kw_only=True)
    scales: np.ndarray = field(kw_only=True)
    """For each id, a factor of its loss."""

    def pack(
        self, samples: Sequence[Sequence[Segment]], first_positions: Sequence[int] | None = None
    ) -> Batch:
        batch, names = super().pack(samples, first_positions), list(self.modalities)
        segments = [each for sample in samples for each in sample if not isinstance(each, Gap)]
        texts = [each for each in segments if isinstance(each, Text)]
        of_output = joined([np.full(len(t.labels), names.index(_modality(t))) for t in texts])
        labels = joined([text.labels for text in texts]).numpy()
        alphabets, within = self._alphabets(labels, of_output.numpy())
        # Sampling has outputs without labels, which stay in their order.
        order = alphabets.argsort(kind="stable") if len(labels) else slice(None)
        by_marker = {int(self.vocabulary.markers[name][0]): n for n, name in enumerate(names)}
        images = [by_marker[int(each.ids[0])] for each in segments if isinstance(each, Latents)]
        tags = Tags(
            self._code_rows(segments),
            np.bincount(alphabets, minlength=2 + len(self.vocabulary.alphabets)).tolist(),
            torch.from_numpy(self.scales[labels[order]]),
            of_output[order],
            torch.tensor(images, dtype=torch.long),
        )
        stream = batch.stream._replace(
            outputs=batch.stream.outputs[order], labels=torch.from_numpy(within[order]), tags=tags
        )
        owners = batch.sample_of_output[order]
        return batch._replace(stream=stream, weights=batch.weights[order], sample_of_output=owners)

    def _alphabets(self, labels: np.ndarray, of_label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each label's alphabet, and its place there. One outside its own takes the vocabulary."""
        alphabets = np.where(labels < self.vocabulary.text_size, TEXT_ALPHABET, WHOLE_VOCABULARY)
        within, names = labels.copy(), list(self.modalities)
        for number, (name, ids) in enumerate(self.vocabulary.alphabets.items(), TEXT_ALPHABET + 1):
            places = np.searchsorted(ids, labels).clip(max=len(ids) - 1)
            is_inside = (of_label == names.index(name)) & (ids[places] == labels)
            alphabets[is_inside], within[is_inside] = number, places[is_inside]
        return alphabets, within

    def _code_rows(self, segments: Sequence[Segment]) -> dict[str, tuple[Tensor, Tensor]]:
        lengths = [len(each.ids) for each in segments if not isinstance(each, Gap)]
        placed = list(zip(segments, itertools.accumulate(lengths, initial=0), strict=False))
        found = {}
        for name, size in position_tables(self.modalities).items():
            rows, places = [], []
            for text, first_row in placed:
                if isinstance(text, ModalText) and text.modality == name:
                    own = text.first_place + np.arange(len(text.ids))
                    is_code = (own >= 0) & (own < size)  # the markers add nothing
                    rows.append(first_row + np.flatnonzero(is_code))
                    places.append(own[is_code])
            found[name] = joined(rows), joined(places)
        return found


def _modality(text: Text) -> str:
    return text.modality if isinstance(text, ModalText) else TEXT
