"""nanoVLM's data: from a conversation to tokens and tiles, and from those to a pack."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_train.data.records.chat import Chat
from ds_train.data.records.conversations import Tokens, read_conversation, with_marks
from ds_train.data.records.images import all_images
from ds_train.data.records.messages import IMAGE, Message
from ds_train.data.records.questions import read_question
from ds_train.data.records.reduced import LazyImage
from ds_train.data.samples import Sample, Visit
from ds_train.errors import FilteredOut, SkipSample, UserError
from ds_train.families.nanovlm.architecture import Architecture
from ds_train.families.nanovlm.model import Tiles
from ds_train.families.nanovlm.recipe import NanoVlmRecipe
from ds_train.families.nanovlm.tiling import Grid, tiling_of
from ds_train.generation.prompts import Case, Prompt
from ds_train.nn.decoder import Pack, joined
from ds_train.objectives.next_token import causal_pack


class Example(NamedTuple):
    tokens: Tokens
    tiles: list[np.ndarray]  # each [side, side, 3], uint8


class Batch(NamedTuple):
    pack: Pack
    tiles: Tiles
    sample_of_output: Tensor  # [outputs]: its sample's place among those given
    num_samples: int
    sample_of_token: Tensor  # [tokens]


class BatchMaker:
    def __init__(self, recipe: NanoVlmRecipe, chat: Chat, architecture: Architecture) -> None:
        self.recipe = recipe
        self.chat = chat
        self.architecture, self.tile_tokens = architecture, architecture.tile_tokens
        self.tiling = tiling_of(architecture, recipe.images, chat.tokenizer)
        self.placeholder_id = chat.tokenizer.convert_tokens_to_ids(self.tiling.placeholder)
        self.closing_id = chat.template.closing_id
        self.end_ids = chat.end_ids

    def read(self, sample: Sample) -> tuple[list[Message] | Tokens, list[str]]:
        """The conversation, and the fields of its images."""
        fields = all_images(sample.visit.members, self.recipe.data.max_pixels)
        if len(fields) > self.recipe.images.max_per_sample:
            raise FilteredOut(f"its {len(fields)} images are more than images.max_per_sample")
        return read_conversation(sample.files, self.recipe.chat, len(fields)), fields

    def tokenize(
        self, conversation: list[Message] | Tokens, fields: list[str], visit: Visit
    ) -> tuple[Tokens, list[str], int]:
        """Its tokens, the fields of the images that they show, and their number of tiles."""
        members = visit.members
        grids = [self.tiling.grid((members[name].width, members[name].height)) for name in fields]
        tile_counts = [0, *itertools.accumulate(map(self.tiling.num_tiles, grids))]
        if isinstance(conversation, Tokens):
            tokens = conversation
            if (found := self._count_tiles(tokens)) != tile_counts[-1]:
                raise SkipSample(f"its ids have room for {found:g} tiles, not {tile_counts[-1]}")
            tokens = Tokens(tokens.ids, tokens.supervised & (tokens.ids != self.placeholder_id))
        else:
            marked = sum(each.content.count(IMAGE) for each in conversation if each.role == "user")
            if marked > len(fields):
                raise SkipSample(f"it marks {marked} image(s) in its text, but has {len(fields)}")
            images = self.tiling.image_texts(grids)
            tokens = self._expanded(
                self.chat.tokenize(conversation, last_only=False, images=images)
            )
        tokens = self.chat.fitted(tokens)
        if (num_tiles := self._count_tiles(tokens)) not in tile_counts:
            raise SkipSample("its supervised tokens end inside an image")
        return tokens, fields[: tile_counts.index(int(num_tiles))], int(num_tiles)

    def encode(self, sample: Sample) -> Example:
        tokens, fields, num_tiles = self.tokenize(*self.read(sample), sample.visit)
        may_reduce = self.recipe.data.reduced_decoding
        images = (LazyImage(sample.files[field], may_reduce) for field in fields)
        tiles = [tile for image in images for tile in self.tiling.tiles(image)]
        if len(tiles) != num_tiles:
            raise SkipSample("its image has changed its size since it was indexed")
        return Example(tokens, tiles)

    def collate(self, examples: Sequence[Example]) -> Batch:
        # Neighbours of one length share a call to attention.
        order = sorted(range(len(examples)), key=lambda number: len(examples[number].tokens.ids))
        pack = causal_pack([examples[number].tokens for number in order])
        tiles = self.tiles_of(
            [tile for number in order for tile in examples[number].tiles], pack.ids
        )
        owners = [np.full(examples[number].tokens.supervised.sum(), number) for number in order]
        of_tokens = [np.full(len(examples[number].tokens.ids), number) for number in order]
        return Batch(pack, tiles, joined(owners), len(examples), joined(of_tokens))

    def case(self, sample: Sample) -> Case:
        fields = all_images(sample.visit.members, self.recipe.data.max_pixels)
        question = read_question(sample.files, self.recipe.chat, len(fields))
        marked = sum(each.content.count(IMAGE) for each in question.messages if each.role == "user")
        if marked > len(fields):
            raise SkipSample(f"it marks {marked} image(s) in its text, but has {len(fields)}")
        return Case.of(question, sample, fields)

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        grids: list[Grid] = [self.tiling.grid(image.size) for image in prompt.images]
        messages = with_marks(prompt.conversation(), len(grids))
        try:
            ids = self.chat.prompt(messages, self.tiling.image_texts(grids))
        except SkipSample as reason:
            raise UserError(f"a prompt cannot be used: {reason}.") from None
        ids = self._expanded(Tokens(ids, np.zeros(len(ids), bool))).ids
        self.chat.check_prompt_length(len(ids))
        return ids.tolist()

    def encode_prompt(self, prompt: Prompt) -> tuple[list[int], list[np.ndarray]]:
        tiles = [tile for image in prompt.images for tile in self.tiling.tiles(image)]
        return self.prompt_ids(prompt), tiles

    def _expanded(self, tokens: Tokens) -> Tokens:
        """The text has one placeholder per tile, as tokenising thousands of them is slow."""
        repeats = np.where(tokens.ids == self.placeholder_id, self.tile_tokens, 1)
        return Tokens(tokens.ids.repeat(repeats), tokens.supervised.repeat(repeats))

    def _count_tiles(self, tokens: Tokens) -> float:
        return np.count_nonzero(tokens.ids == self.placeholder_id) / self.tile_tokens

    def tiles_of(self, tiles: Sequence[np.ndarray], ids: Tensor) -> Tiles:
        side = self.tiling.tile_size
        pixels = torch.from_numpy(np.array(tiles, np.uint8).reshape(-1, side, side, 3))
        return Tiles(pixels.permute(0, 3, 1, 2), (ids == self.placeholder_id).nonzero()[:, 0])
