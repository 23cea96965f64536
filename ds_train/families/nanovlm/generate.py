"""Answering a question about images, token by token."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn

from ds_train.families.nanovlm.data import BatchMaker
from ds_train.generation.batching import AnyRank, Decoding
from ds_train.generation.decoder_passes import TokenRequest, serve_tokens
from ds_train.generation.kv_cache import KVCache
from ds_train.generation.next_token import causal_feed, decode_tokens
from ds_train.generation.prompts import Prompt, as_answer
from ds_train.nn.decoder import Pack, joined
from ds_train.nn.execution.transfer import to_device


def answer(prompt: Prompt, seed: int, batches: BatchMaker) -> Decoding[str]:
    chat, (ids, tiles) = batches.chat, batches.encode_prompt(prompt)
    feed = causal_feed(tiles, len(tiles) * batches.architecture.grid**2)
    written = yield from decode_tokens(feed, ids, chat.end_ids, batches.recipe.sample, seed)
    return as_answer(chat.decode(written), len(written), batches.recipe.sample.max_tokens)


def serve(
    model: nn.Module, batches: BatchMaker, any_rank: AnyRank, requests: Sequence[TokenRequest]
) -> list[tuple[Tensor, KVCache]]:
    device = next(model.parameters()).device
    pixels = [tile for each in requests for tile in each.pixels or ()]
    (has_images,) = any_rank([bool(pixels)])

    def predict(pack: Pack) -> Tensor:
        tiles = None
        if has_images:
            # A placeholder that the model has written itself stands for no image.
            shown = [each.ids if each.pixels else np.full(len(each.ids), -1) for each in requests]
            tiles = to_device(batches.tiles_of(pixels, joined(shown)), device)
            tiles = tiles.in_range(batches.architecture.pixel_range)
        return model(pack, tiles)[:, : batches.chat.num_tokens]

    return serve_tokens(predict, requests, device)
