"""From messages to tokens, each marked as learned or not."""

import bisect
import hashlib
from collections.abc import Sequence

import numpy as np

from ds_train.data.records.chat_template import ChatTemplate, Rendered
from ds_train.data.records.conversations import Tokens
from ds_train.data.records.messages import Message
from ds_train.data.records.tokenizers import Tokenizer, first_tokens
from ds_train.errors import FilteredOut, SkipSample, UserError
from ds_train.recipe.family_schema import ChatSection


class Chat:
    def __init__(self, tokenizer: Tokenizer, settings: ChatSection) -> None:
        self.tokenizer = tokenizer
        self.settings = settings
        self.template = ChatTemplate(tokenizer)
        self.num_tokens = len(tokenizer)

    def fingerprint(self) -> str:
        """Of everything here that decides a sample's tokens."""
        parts = [self.tokenizer.backend_tokenizer.to_str(), str(self.tokenizer.chat_template)]
        parts += [self.settings.model_dump_json(), str(self.tokenizer.eos_token)]
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()

    def tokenize(
        self, messages: Sequence[Message], last_only: bool, images: Sequence[str] | None = None
    ) -> Tokens:
        """The text is tokenised once, whole: turn by turn, tokens would not join as in use."""
        if messages[0].role == "assistant":
            raise SkipSample("it opens with an answer, to no question")
        targets = [number for number, message in enumerate(messages) if message.is_target]
        rendered = self.template.conversation(
            messages, images, targets[-1:] if last_only else targets
        )
        tokens, is_whole = self._tokens(rendered)
        if not is_whole and self.settings.too_long == "skip":
            raise FilteredOut(
                f"its {len(rendered.text):,} characters exceed chat.max_tokens "
                f"({self.settings.max_tokens:,})"
            )
        tokens.supervised[-1] = True  # also where the text was cut, so that it is seen to go on
        return tokens

    def prompt(
        self, messages: Sequence[Message], images: Sequence[str] | None = None
    ) -> np.ndarray:
        """The ids up to where an answer begins."""
        return self._tokens(self.template.prompt(messages, images))[0].ids

    def fitted(self, tokens: Tokens) -> Tokens:
        """Within the limit, and ending with a supervised token.

        Images are never supervised, so a cut cannot leave a part of one behind.
        """
        limit = self.settings.max_tokens
        if len(tokens.ids) and not 0 <= tokens.ids.min() <= tokens.ids.max() < self.num_tokens:
            raise SkipSample(f"it has ids outside the tokenizer's {self.num_tokens:,} tokens")
        # Nothing precedes the first token, so nothing could predict it.
        supervised = np.concatenate([[False], tokens.supervised[1:]])
        if not len(targets := np.flatnonzero(supervised)):
            raise SkipSample("it has no token to learn")
        if targets[-1] >= limit and self.settings.too_long == "skip":
            raise FilteredOut(f"its {targets[-1] + 1:,} tokens exceed chat.max_tokens ({limit:,})")
        if targets[0] >= limit:
            raise FilteredOut(f"its question alone fills chat.max_tokens ({limit:,})")
        length = targets[targets < limit][-1] + 1
        return Tokens(tokens.ids[:length], supervised[:length])

    def check_prompt_length(self, length: int) -> None:
        if length > self.settings.max_tokens:
            raise UserError(f"a prompt has {length:,} tokens, more than chat.max_tokens.")

    def encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def encode_plain(self, text: str) -> tuple[list[int], list[int]]:
        """Its ids, with control tokens' names as ordinary text, and where in it each ends."""
        encoded = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        controls, ids, ends = set(self.template.control_tokens.values()), list[int](), []
        for number, (start, end) in zip(
            encoded["input_ids"], encoded["offset_mapping"], strict=True
        ):
            own = self._spelled(text[start:end], number) if number in controls else [number]
            ids += own
            ends += [end] * len(own)
        return ids, ends

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True).strip()

    @property
    def end_ids(self) -> frozenset[int]:
        ids = (self.template.closing_id, self.tokenizer.eos_token_id)
        return frozenset(number for number in ids if number is not None)

    def _tokens(self, rendered: Rendered) -> tuple[Tokens, bool]:
        """And whether they are all: a text far beyond the limit is not tokenised to its end."""
        text, typed, answers = rendered
        options = {"add_special_tokens": False, "return_offsets_mapping": True}
        encoded, is_whole = first_tokens(self.tokenizer, text, self.settings.max_tokens, **options)
        ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
        starts, ends = np.array(offsets).T
        supervised = np.zeros(len(ids), bool)
        for start, stop in answers:
            supervised |= (ends > start) & (starts < stop)
        if typed:
            controls = set(self.template.control_tokens.values())
            pieces = [
                self._spelled(text[start:stop], number)
                if number in controls and _holds_one_of(typed, start, stop)
                else [number]
                for number, (start, stop) in zip(ids, offsets, strict=True)
            ]
            ids = [number for piece in pieces for number in piece]
            supervised = supervised.repeat([len(piece) for piece in pieces])
        return Tokens(np.array(ids, np.int64), supervised), is_whole

    def _spelled(self, name: str, number: int) -> list[int]:
        """A control token's name as ordinary text."""
        ids = self.tokenizer(name, add_special_tokens=False, split_special_tokens=True)["input_ids"]
        return [each for letter in name for each in self.encode(letter)] if number in ids else ids


def _holds_one_of(places: list[int], start: int, stop: int) -> bool:
    return bisect.bisect_left(places, start) < bisect.bisect_left(places, stop)
