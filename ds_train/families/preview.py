"""Tokens as text, in runs that training treats alike."""

import itertools

import numpy as np
from PIL import Image

from ds_train.data.records.tokenizers import Tokenizer
from ds_train.family import Shown

_MANY = 4  # repeats of a special token that are shown as one


def token_runs(
    tokenizer: Tokenizer, ids: np.ndarray, has_loss: np.ndarray, is_masked: np.ndarray | None = None
) -> list[Shown]:
    """Each array is [tokens]. A masked token has its own id, not that of the mask."""
    is_masked = np.zeros(len(ids), bool) if is_masked is None else is_masked
    special, repeated = set(tokenizer.added_tokens_decoder), np.full(len(ids), -1)
    for token, run in itertools.groupby(range(len(ids)), ids.__getitem__):
        if token in special and len(places := list(run)) >= _MANY:
            repeated[places] = token

    def treatment(place: int) -> object:
        return repeated[place] if repeated[place] >= 0 else (has_loss[place], is_masked[place])

    shown = []
    keys = [(repeated[place] >= 0, treatment(place)) for place in range(len(ids))]
    for (is_repeat, _), run in itertools.groupby(range(len(ids)), keys.__getitem__):
        places = list(run)
        masked, note = int(is_masked[places].sum()), ""
        if is_repeat:
            note = f"{len(places):,} times" + (f", {masked:,} masked" if masked else "")
        text = tokenizer.decode(ids[places[:1] if is_repeat else places].tolist())
        shown.append(Shown(text, bool(has_loss[places].any()), bool(masked), note))
    return shown


def heading(name: str) -> Shown:
    """Before another view of the same sample."""
    return Shown("", note=name, is_heading=True)


def shown_mask(weights: np.ndarray) -> Shown:
    """`weights` is [latent rows, latent columns], from 0 to 1."""
    return Shown(Image.fromarray((weights * 255).round().astype(np.uint8)), note="loss mask")
