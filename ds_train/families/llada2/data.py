"""LLaDA2's data: from a sample to a padded and masked sequence, and from those to a pack."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_train.data.records.chat import Chat
from ds_train.data.records.conversations import Tokens, read_conversation
from ds_train.data.records.images import is_image
from ds_train.data.records.messages import Message
from ds_train.data.samples import Sample, Use, generator_for
from ds_train.errors import SkipSample
from ds_train.families.llada2.documents import Documents, is_document
from ds_train.families.llada2.recipe import Llada2Recipe
from ds_train.nn.decoder import Pack, joined
from ds_train.objectives.masked_diffusion import Diffusion, Noised, sample_edited, sample_mask


class Term(IntEnum):
    ANSWER, FILL = 0, 1
    """Masked tokens."""
    EDIT, KEEP = 2, 3
    """Visible ones: replaced, and unchanged."""


class Example(NamedTuple):
    noised: Noised
    fill_start: int
    maskable: np.ndarray  # [length], bool
    rate: float
    mask_noise: float
    entropy: tuple[int, ...]


class Batch(NamedTuple):
    pack: Pack
    terms: Tensor  # [outputs], each a `Term`
    weights: Tensor  # [outputs]
    counts: Tensor  # [terms, samples]
    sample_of_output: Tensor  # [outputs]
    num_samples: int
    sample_of_token: Tensor  # [tokens]
    mask_noise: tuple[Tensor, Tensor] | None
    """Rows of the pack, and [rows, width] to add to their embeddings."""


def refuse_images(sample: Sample) -> None:
    if any(map(is_image, sample.visit.members)):
        raise SkipSample("it has an image, which LLaDA2 cannot read")


class BatchMaker:
    def __init__(self, recipe: Llada2Recipe, chat: Chat, diffusion: Diffusion, width: int) -> None:
        self.settings = recipe.diffusion
        self.chat = chat
        self.diffusion, self._width = diffusion, width
        self._is_weighted = self.settings.weighting == "inverse_rate" or bool(recipe.preference)
        self.documents = Documents(chat, self.settings.block_size, recipe.chat.plain_text)
        eos, pad = chat.tokenizer.eos_token_id, chat.tokenizer.pad_token_id
        is_padded = self.settings.fill == "full" and self.settings.fill_token == "pad"
        self.fill_id = pad if is_padded and pad not in (None, diffusion.mask_id) else eos
        self.end_ids = chat.end_ids | {self.fill_id}

    def read(self, sample: Sample) -> list[Message] | Tokens:
        refuse_images(sample)
        return read_conversation(sample.files, self.chat.settings, num_images=0)

    def measure(self, sample: Sample) -> Sequence[int]:
        refuse_images(sample)
        if document := self.documents.read(sample):
            return self.documents.measure(document)
        tokens, _ = self.tokenize(sample)
        return len(tokens.ids), int(tokens.supervised.argmax())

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
        visit, settings = sample.visit, self.settings
        tokenize = self.documents.tokenize if is_document(visit.measures) else self.tokenize
        (ids, maskable), fill_start = tokenize(sample)
        masked, rate = sample_mask(maskable, settings.noise, visit.rng())
        edited = None
        if editing := settings.editing:
            vocabulary = self.diffusion.mask_id, self.chat.num_tokens
            rng = generator_for(Use.EDITING, visit.entropy)
            edited = sample_edited(ids, maskable, editing.replaced, *vocabulary, rng)
        noised = Noised(
            ids,
            masked,
            prompt_length=int(maskable.argmax()),
            complement=maskable & ~masked if settings.complementary else None,
            edited=edited,
            block_size=settings.scheduled_size(visit.step),
        )
        noise = settings.mask_noise_at(visit.step)
        return Example(noised, fill_start, maskable, rate, noise, visit.entropy)

    def collate(self, examples: Sequence[Example]) -> Batch:
        # Neighbours of one length share a call to full attention.
        order = sorted(range(len(examples)), key=lambda number: len(examples[number].noised.ids))
        pack = self.diffusion.pack([examples[number].noised for number in order])
        terms, weights, counts = [], [np.empty(0)], np.zeros((len(Term), len(examples)))
        for number in order:
            own_terms, own_weights, counts[:, number] = self._outputs(examples[number])
            terms.append(own_terms)
            weights.append(own_weights)
        sample_of_token = joined([np.full(self._num_rows(examples[n].noised), n) for n in order])
        return Batch(
            pack,
            joined(terms),
            torch.from_numpy(np.concatenate(weights)).float(),
            torch.from_numpy(counts).float(),
            joined([np.full(len(own), n) for n, own in zip(order, terms, strict=True)]),
            len(examples),
            sample_of_token,
            self._mask_noise(examples, pack.ids, sample_of_token),
        )

    def _outputs(self, example: Example) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each output's term and its weight, and the sample's count for each term."""
        noised, rate = example.noised, example.rate
        of_masked = np.where(
            np.arange(len(noised.ids)) < example.fill_start, Term.ANSWER, Term.FILL
        )
        terms, weights = [], []
        masks = [(noised.masked, rate)]
        masks += [] if noised.complement is None else [(noised.complement, 1 - rate)]
        for mask, own_rate in masks:
            terms.append(of_masked[mask])
            # Each copy gives the bound, so together they give their mean.
            divisor = own_rate * len(masks) if self._is_weighted else 1.0
            weights.append(1 / np.full(mask.sum(), divisor))
        counted = [of_masked[example.maskable]] if self._is_weighted else [*terms]
        if edited := noised.edited:
            terms.append(np.where(edited.ids == noised.ids, Term.KEEP, Term.EDIT)[edited.scored])
            weights.append(np.ones(len(terms[-1])))
            counted.append(terms[-1])
        counts = np.bincount(np.concatenate(counted), minlength=len(Term))
        return np.concatenate(terms), np.concatenate(weights), counts

    def _mask_noise(
        self, examples: Sequence[Example], ids: Tensor, sample_of_token: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        if not any(example.mask_noise for example in examples):
            return None
        rows = (ids == self.diffusion.mask_id).nonzero()[:, 0]
        owners, noise = sample_of_token[rows].numpy(), np.empty((len(rows), self._width), "f4")
        for number, example in enumerate(examples):
            own, rng = owners == number, generator_for(Use.MASK_NOISE, example.entropy)
            noise[own] = example.mask_noise * rng.standard_normal((own.sum(), self._width), "f4")
        return rows, torch.from_numpy(noise)

    def _num_rows(self, noised: Noised) -> int:
        diffusion = self.diffusion.with_blocks_of(noised.block_size)
        return diffusion.num_rows(len(noised.ids), noised.prompt_length, self.settings.num_copies)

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
