"""From messages to tokens, through a tokenizer's chat template."""

import hashlib
from collections.abc import Callable, Sequence
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from jinja2 import TemplateError

from ds_train.data.records.conversations import Message, Tokens
from ds_train.errors import FilteredOut, SkipSample, UserError
from ds_train.pretrained import fetch, find_files, from_pretrained, loading, read_config
from ds_train.recipe.text_schema import BUILTIN_TOKENIZER, ChatSection

Tokenizer = Any  # one of transformers' fast tokenizers
Renderer = Callable[[Sequence[Message], bool], str]  # the flag: open an answer after the messages

TOKENIZER_FILES = ("tokenizer*", "*_tokens*.json", "vocab.*", "merges.txt", "chat_template.*")
CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Some templates state today's date, which would make a run depend on the day that it resumes.
_TODAY = date(2025, 1, 1)


def open_tokenizer(key: str, location: str) -> Tokenizer:
    from transformers import AutoTokenizer

    if location == BUILTIN_TOKENIZER:
        return _byte_tokenizer()
    folder = str(Path(location).parent) if Path(location).is_file() else location
    if Path(folder).is_dir() and not find_files(key, folder, "tokenizer*", "vocab.*"):
        raise UserError(f"{key}: {location} has no tokenizer.json. Set model.tokenizer.")
    if _has_stock_config(key, folder):
        tokenizer = from_pretrained(AutoTokenizer, key, folder, trust_remote_code=False)
    else:
        # transformers would also read config.json, and warn of its model type or fail on its JSON.
        files = fetch(key, folder, *TOKENIZER_FILES)
        with TemporaryDirectory() as alone, loading(key, location):
            for file in {file for pattern in TOKENIZER_FILES for file in files.glob(pattern)}:
                Path(alone, file.name).symlink_to(file.absolute())
            tokenizer = AutoTokenizer.from_pretrained(alone, trust_remote_code=False)
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise UserError(f"{key}: {location} has no tokenizer.json. Set model.tokenizer.")
    return tokenizer


def _has_stock_config(key: str, location: str) -> bool:
    from transformers import CONFIG_MAPPING

    try:
        return read_config(key, location).get("model_type") in CONFIG_MAPPING
    except UserError:
        return False


def add_tokens(tokenizer: Tokenizer, tokens: Sequence[str]) -> None:
    """Those that it lacks get the next ids, in order."""
    known = tokenizer.get_added_vocab()
    tokenizer.add_tokens([token for token in tokens if token not in known], special_tokens=True)


def use_chatml(tokenizer: Tokenizer) -> None:
    add_tokens(tokenizer, CHATML_TOKENS)
    tokenizer.chat_template = CHATML


def _byte_tokenizer() -> Tokenizer:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=CHATML_TOKENS[1])


class Chat:
    def __init__(self, tokenizer: Tokenizer, settings: ChatSection) -> None:
        self.tokenizer = tokenizer
        self.settings = settings
        self.num_tokens = len(tokenizer)

    def fingerprint(self) -> str:
        """Of everything here that decides a sample's tokens."""
        parts = [self.tokenizer.backend_tokenizer.to_str(), str(self.tokenizer.chat_template)]
        parts += [self.settings.model_dump_json(), str(self.tokenizer.eos_token)]
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()

    def render(self, messages: Sequence[tuple[str, Any]], open_answer: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                [{"role": role, "content": content} for role, content in messages],
                add_generation_prompt=open_answer,
                tokenize=False,
                strftime_now=_TODAY.strftime,
            )
        except TemplateError as error:
            raise SkipSample(f"the chat template refuses it: {error}") from None

    def tokenize(self, messages: Sequence[Message], render: Renderer, last_only: bool) -> Tokens:
        """An answer is supervised from after its header up to the next message.

        The text is tokenised once, whole: turn by turn, tokens would not join as they do in use.
        """
        if messages[0].role == "assistant":
            raise SkipSample("it opens with an answer, to no question")
        text = render(messages, False)
        encoded = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        starts, ends = np.array(encoded["offset_mapping"]).T
        supervised = np.zeros(len(starts), bool)
        answers = [n for n, message in enumerate(messages) if message.role == "assistant"]
        for answer in answers[-1:] if last_only else answers:
            before = render(messages[:answer], True)
            through = text if answer + 1 == len(messages) else render(messages[: answer + 1], False)
            if not (text.startswith(before) and text.startswith(through)):
                raise SkipSample("the chat template words its prompt otherwise once it is answered")
            supervised |= (ends > len(before)) & (starts < len(through))
        return Tokens(np.array(encoded["input_ids"], np.int64), supervised)

    def fitted(self, tokens: Tokens) -> Tokens:
        """Within the limit, and ending with a supervised token.

        Pictures are never supervised, so a cut cannot leave a part of one behind.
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

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True).strip()

    def closing_id(self, render: Renderer) -> int | None:
        """The special token with which the template closes an answer, or else the end token."""
        probe = "?!?"
        text = render([Message("user", "a"), Message("assistant", probe)], False)
        special = self.tokenizer.added_tokens_decoder
        closing = (n for n in self.encode(text.rpartition(probe)[2]) if n in special)
        return next(closing, self.tokenizer.eos_token_id)

    def end_ids(self, render: Renderer) -> frozenset[int]:
        ids = (self.closing_id(render), self.tokenizer.eos_token_id)
        return frozenset(number for number in ids if number is not None)


def first_exchange(conversation: list[Message] | Tokens) -> tuple[str, str, str] | None:
    """The system message, the first question and its answer."""
    if isinstance(conversation, Tokens):
        return None
    system = conversation[0].content if conversation[0].role == "system" else ""
    question, answer, *_ = [m for m in conversation if m.role != "system"] + conversation[-1:]
    is_exchange = (question.role, answer.role) == ("user", "assistant")
    return (system, question.content, answer.content) if is_exchange else None


def asking(system: str, question: str) -> list[Message]:
    return [Message("system", system)] * bool(system) + [Message("user", question)]
