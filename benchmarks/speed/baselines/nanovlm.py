"""transformers' SmolVLM, with its own loss: conversations are padded to the longest in the batch,
and every position gets logits. The tiles that pad a batch never reach the vision tower."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import SmolVLMConfig, SmolVLMForConditionalGeneration

from benchmarks.speed.baselines.loop import DEVICE, Baseline, train
from ds_train.families.backbones import values_of

IGNORED = -100
NAMES = {
    r"^vision\.layers": "vision.encoder.layers",
    r"^vision": "model.vision_model",
    r"^projector": "model.connector.modality_projection.proj",
    r"^language": "model.text_model",
}


class SmolVlm(Baseline):
    def __init__(self, family: Any) -> None:
        super().__init__(family)
        architecture = family.architecture
        config = SmolVLMConfig(
            vision_config=values_of(architecture.vision) | {"model_type": "smolvlm_vision"},
            text_config=values_of(architecture.language),
            scale_factor=architecture.pixel_shuffle,
            image_token_id=family.batches.placeholder_id,
            pad_token_id=0,
            tie_word_embeddings=True,
        )
        with DEVICE:
            self.model = SmolVLMForConditionalGeneration(config)
        self.start_from_our_weights(NAMES)

    def collate(self, examples: list[Any]) -> dict[str, Tensor]:
        def padded(rows: list[np.ndarray], value: int = 0) -> Tensor:
            return pad_sequence(list(map(torch.from_numpy, rows)), True, value)

        tokens = [each.tokens for each in examples]
        return {
            "input_ids": padded([ids for ids, _ in tokens]),
            "attention_mask": padded([np.ones_like(ids) for ids, _ in tokens]),
            "labels": padded([np.where(scored, ids, IGNORED) for ids, scored in tokens], IGNORED),
            "tiles": padded([np.stack(each.tiles) for each in examples]),
            "is_tile": padded([np.ones(len(each.tiles), bool) for each in examples]),
        }

    def losses(self, batch: dict[str, Tensor]) -> Iterator[Tensor]:
        pixels = batch.pop("tiles").permute(0, 1, 4, 2, 3) / 127.5 - 1
        pixels *= batch.pop("is_tile")[:, :, None, None, None]  # the model drops tiles of zeros
        yield self.model(**batch, pixel_values=pixels, use_cache=False).loss


if __name__ == "__main__":
    train(SmolVlm)
