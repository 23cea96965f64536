"""LLaDA2's data: from a conversation to a padded and masked sequence, and from those to a pack."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ds_train.data.records.chat import Chat
from ds_train.data.records.conversations import Tokens, read_conversation
from ds_train.data.records.images import is_image
from ds_train.data.records.messages import Message
from ds_train.data.samples import Sample
from ds_train.errors import SkipSample
from ds_train.families.llada2.recipe import Llada2Recipe
from ds_train.nn.decoder import Pack, joined
from ds_train.objectives.masked_diffusion import Diffusion, Noised, sample_mask


class Example(NamedTuple):
    noised: Noised
    fill_start: int


class Batch(NamedTuple):
    pack: Pack
    is_fill: Tensor  # [outputs]
    sample_of_output: Tensor  # [outputs]
    num_samples: int
    sample_of_token: Tensor  # [tokens]


def refuse_images(sample: Sample) -> None:
    if any(map(is_image, sample.visit.members)):
        raise SkipSample("it has an image, which LLaDA2 cannot read")


class BatchMaker:
    def __init__(self, recipe: Llada2Recipe, chat: Chat, diffusion: Diffusion) -> None:
        self.settings = recipe.diffusion
        self.chat = chat
        self.diffusion = diffusion
        eos, pad = chat.tokenizer.eos_token_id, chat.tokenizer.pad_token_id
        is_padded = self.settings.fill == "full" and self.settings.fill_token == "pad"
        self.fill_id = pad if is_padded and pad not in (None, diffusion.mask_id) else eos
        self.end_ids = chat.end_ids | {self.fill_id}

    def read(self, sample: Sample) -> list[Message] | Tokens:
        refuse_images(sample)
        return read_conversation(sample.files, self.chat.settings, num_images=0)

    def tokenize(self, sample: Sample) -> tuple[Tokens, int]:
        """The prompt, the last answer and the EOS padding; and where that starts."""
        conversation = self.read(sample)
        if isinstance(conversation, Tokens):
            whole = self._without_padding(conversation)
        else:
            whole = self.chat.tokenize(conversation, last_only=True)
        ids, supervised = self.chat.fitted(whole)
        if self.diffusion.mask_id in ids[supervised]:
            raise SkipSample(f"its answer holds the mask token, {self.chat.tokenizer.mask_token}")
        # An end token after a cut would teach the model to stop early.
        was_cut = whole.supervised[len(ids) :].any()
        padding = (0, 0 if was_cut else self._filled_length(ids[supervised], len(ids)) - len(ids))
        filled_ids = np.pad(ids, padding, constant_values=self.fill_id)
        return Tokens(filled_ids, np.pad(supervised, padding, constant_values=True)), len(ids)

    def encode(self, sample: Sample) -> Example:
        (ids, supervised), fill_start = self.tokenize(sample)
        masked = sample_mask(supervised, self.settings.noise, sample.visit.rng())
        return Example(Noised(ids, masked, int(supervised.argmax())), fill_start)

    def collate(self, examples: Sequence[Example]) -> Batch:
        # Neighbours of one length share a call to full attention.
        order = sorted(range(len(examples)), key=lambda number: len(examples[number].noised.ids))
        masked = {number: np.flatnonzero(examples[number].noised.masked) for number in order}
        return Batch(
            self.diffusion.pack([examples[number].noised for number in order]),
            joined([places >= examples[n].fill_start for n, places in masked.items()]).bool(),
            joined([np.full(len(places), number) for number, places in masked.items()]),
            len(examples),
            joined([np.full(self._num_rows(examples[n].noised), n) for n in order]),
        )

    def _num_rows(self, noised: Noised) -> int:
        return sum(map(len, self.diffusion.halves(len(noised.ids), noised.prompt_length)))

    def _filled_length(self, answer: np.ndarray, length: int) -> int:
        settings, limit = self.settings, self.chat.settings.max_tokens
        if settings.fill == "full":
            return limit
        length += self.end_ids.isdisjoint(answer.tolist())  # without one, it would never stop
        blocks = math.ceil(length / settings.block_size) + settings.fill_blocks
        return min(blocks * settings.block_size, limit)

    def _without_padding(self, tokens: Tokens) -> Tokens:
        """Ready-made ids often come padded. One end token stays, and the recipe adds the rest."""
        length = np.flatnonzero(tokens.ids != self.fill_id).max(initial=-1) + 2
        return Tokens(tokens.ids[:length], tokens.supervised[:length])
