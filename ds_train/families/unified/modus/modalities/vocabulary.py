"""The ids that follow from the registry: each modality's markers, codes and alphabet."""

from collections.abc import Sequence

import numpy as np

from ds_train.data.records.tokenizers import CHATML_TOKENS, Tokenizer
from ds_train.families.unified.data.vocabulary import Vocabulary
from ds_train.families.unified.modus.recipe import EDGE_WEIGHTS, ModusModel, registry


class ModusVocabulary(Vocabulary):
    def __init__(self, tokenizer: Tokenizer, model: ModusModel) -> None:
        self.bins, modalities = model.coordinate_bins, model.modalities
        names = registry.token_names(modalities, self.bins)
        super().__init__(tokenizer, *CHATML_TOKENS, more=names)
        id_of = tokenizer.get_added_vocab()

        def ids(tokens: Sequence[str]) -> np.ndarray:
            return np.array([id_of[token] for token in tokens], np.int64)

        has_boxes = any(modality.has_boxes for modality in modalities.values())
        self.coordinates = ids(registry.coordinate_names(self.bins if has_boxes else 0)).reshape(
            4, -1
        )
        self.markers: dict[str, np.ndarray] = {}
        self.codes: dict[str, np.ndarray] = {}
        self.alphabets: dict[str, np.ndarray] = {}
        """Of the codebooks: the ids over which each takes its softmax, in order."""
        for name, modality in modalities.items():
            own = registry.marker_names(name)
            if modality.kind == "text":
                self.markers[name] = np.array([self.start, self.end])
            elif name == registry.RGB:
                self.markers[name] = self.image_markers
            elif modality.kind == "image":
                self.markers[name] = np.array([id_of[own[0]], self.image_markers[1]])
            else:
                self.markers[name] = ids(own)
                parts = [self.codes.setdefault(name, ids(registry.code_names(name, modality)))]
                if modality.has_boxes:
                    parts.append(self.coordinates.ravel())
                if modality.layout == "detections":  # its end marker says when to stop
                    parts.append(ids(own[1:]))
                self.alphabets[name] = np.sort(np.concatenate(parts))
        self.text_size = int(min((ids[0] for ids in self.alphabets.values()), default=self.size))
        self.never_written += [int(m[0]) for m in self.markers.values() if m[0] < self.text_size]

    def box_tokens(self, boxes: np.ndarray) -> np.ndarray:
        """[boxes, 4] as fractions of the image -> [boxes, 4] ids."""
        bins = np.rint(boxes * self.bins).clip(0, self.bins - 1).astype(np.int64)
        return self.coordinates[np.arange(4), bins]

    def boxes(self, tokens: np.ndarray) -> np.ndarray:
        return (tokens[:, :, None] == self.coordinates).argmax(axis=2) / self.bins

    def coordinate_scales(self) -> np.ndarray:
        """For each id, a factor of its loss. Those of the coordinates have a mean of 1."""
        low = np.ones(self.bins)
        low[: len(EDGE_WEIGHTS)] = EDGE_WEIGHTS
        scales = np.ones(self.size, np.float32)
        scales[self.coordinates] = np.stack([low, low, low[::-1], low[::-1]]) / low.mean()
        return scales
