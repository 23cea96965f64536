"""nanoVLM for `ds-train check`: a conversation, with each tile in the place of its tokens."""

import numpy as np
from PIL import Image

from ds_train.families.nanovlm.batches import BatchMaker, Example
from ds_train.families.showing import token_runs
from ds_train.family import Shown


def show(batches: BatchMaker, example: Example) -> list[Shown]:
    (ids, supervised), tokenizer, size = example.tokens, batches.chat.tokenizer, batches.tile_tokens
    starts = np.flatnonzero(ids == batches.placeholder_id)[::size]
    shown, done = [], 0
    for start, tile in zip(starts, example.tiles, strict=True):
        shown += token_runs(tokenizer, ids[done:start], supervised[done:start])
        shown.append(Shown(Image.fromarray(tile), note=f"{size} tokens"))
        done = start + size
    return shown + token_runs(tokenizer, ids[done:], supervised[done:])
