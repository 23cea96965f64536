"""A unified model's tokenizer, with the markers that frame its segments."""

import hashlib
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ds_train.data.records.tokenizers import Tokenizer, add_tokens, first_tokens

IMAGE_MARKERS = ("<|vision_start|>", "<|vision_end|>")


class Vocabulary:
    def __init__(
        self,
        tokenizer: Tokenizer,
        start: str,
        end: str,
        mask: str | None = None,
        more: Sequence[str] = (),
    ) -> None:
        """The markers and `more` are added to the tokenizer, in order, where it lacks them."""
        markers = [start, end, *IMAGE_MARKERS, *filter(None, [mask])]
        num_known = len(tokenizer)
        add_tokens(tokenizer, [*markers, *more])
        self.tokenizer = tokenizer
        self.max_tokens = 2**20
        """A text is not encoded far beyond this."""
        self.size = self.text_size = len(tokenizer)
        """Text has the ids below `text_size`."""
        self.added = range(num_known, self.size)
        ids = tokenizer.convert_tokens_to_ids(markers)
        self.start, self.end, self.mask = ids[0], ids[1], ids[-1]
        self.image_markers = np.array(ids[2:4])
        self.never_written: list[int] = [number for number in ids if number != self.end]

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.tokenizer.backend_tokenizer.to_str().encode()).hexdigest()

    def encode(self, text: str) -> np.ndarray:
        """A marker that somebody typed stays text."""
        options = {"add_special_tokens": False, "split_special_tokens": True}
        encoded, _ = first_tokens(self.tokenizer, text, self.max_tokens, **options)
        return np.array(encoded["input_ids"], np.int64)

    def framed(self, text: str) -> np.ndarray:
        return np.concatenate([[self.start], self.encode(text), [self.end]])

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True).strip()
