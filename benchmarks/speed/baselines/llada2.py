"""LLaDA2 as published, on transformers' glm4_moe: each sample is padded to 2,048 tokens, and its
noisy and clean copies go through one pass, under a dense mask and with logits at every position."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks.speed.baselines.loop import DEVICE, Baseline, train
from ds_train.families.backbones import config_of, values_of
from ds_train.nn.rows import take_rows

IGNORED = -100


def block_mask(length: int, block_size: int) -> Tensor:
    """[queries, keys] over the noisy copy, then the clean one."""
    keys = torch.arange(length) // block_size
    queries, never = keys[:, None], torch.zeros(length, length, dtype=torch.bool)
    noisy = torch.cat([queries == keys, queries > keys], dim=1)
    return torch.cat([noisy, torch.cat([never, queries >= keys], dim=1)])


class Glm4Moe(Baseline):
    def __init__(self, family: Any) -> None:
        super().__init__(family)
        with DEVICE:
            self.model = AutoModelForCausalLM.from_config(
                config_of(values_of(family.config)),
                attn_implementation="sdpa",
                experts_implementation="grouped_mm",
            )
        self.start_from_our_weights({r"^(?!lm_head)": "model."})
        self.length = length = self.recipe.chat.max_tokens
        is_seen = block_mask(length, self.recipe.diffusion.block_size)
        # Additive, or the kernel would convert it in every layer.
        self.mask = torch.where(is_seen, 0.0, -torch.inf)[None, None].to(DEVICE, self.dtype)
        self.positions = torch.arange(length, device=DEVICE).repeat(2)[None]

    def collate(self, examples: list[Any]) -> tuple[Tensor, Tensor]:
        clean = np.stack([each.noised.ids for each in examples])
        masked = np.stack([each.noised.masked for each in examples])
        noisy = np.where(masked, self.family.diffusion.mask_id, clean)
        labels = np.where(masked, clean, IGNORED)
        return torch.from_numpy(np.hstack([noisy, clean])), torch.from_numpy(labels)

    def losses(self, batch: tuple[Tensor, Tensor]) -> Iterator[Tensor]:
        count = (batch[1] != IGNORED).sum()
        for ids, labels in zip(*batch, strict=True):  # the published micro-batch is one sample
            # The stock lookup, but for a CPU in bf16, which would round the mask token's gradient.
            rows = take_rows(self.model.get_input_embeddings().weight, ids)[None]
            given = {"attention_mask": self.mask, "position_ids": self.positions}
            logits = self.model(inputs_embeds=rows, use_cache=False, **given).logits
            yield F.cross_entropy(logits[0, : self.length].float(), labels, reduction="sum") / count


if __name__ == "__main__":
    train(Glm4Moe)
