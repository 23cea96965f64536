"""Frozen text encoders. Loader processes tokenize; the training process encodes."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ds_train.checkpoint.pretrained import from_pretrained, has_remote_code, identity
from ds_train.errors import UserError
from ds_train.families.lumina.architecture import Subfolders
from ds_train.families.lumina.recipe import BUILTIN_TEXT_ENCODER, TextEncoderSection
from ds_train.nn.encoders.meta import meta_transformer

Tokens = tuple[int, ...]
_MODEL, _KEY = "encoders.text", "encoders.text.path"
_PROBE = "A Café's  12 RED chairs,\n外で。"
_MOST_CHARACTERS = 256  # of a token. A tokenizer would work through all of a text that it cuts


class TextEncoder(Protocol):
    width: int

    def identities(self) -> dict[str, str]:
        """Of the model, and of its tokenizer."""

    def tokenize(self, text: str) -> Tokens: ...

    def load(self, device: torch.device, dtype: torch.dtype) -> None: ...

    def load_on_meta(self, dtype: torch.dtype) -> nn.Module | None:
        """From its config alone. Returns its model, if it has one."""

    def keep_only(self, texts: Sequence[Tokens]) -> None:
        """Frees its memory. From then on it can encode these texts alone."""

    def encode(self, texts: Sequence[Sequence[int]]) -> Tensor:
        """The texts' features, end to end: [tokens, width]."""


def open_text_encoder(settings: TextEncoderSection) -> TextEncoder:
    if settings.path == BUILTIN_TEXT_ENCODER:
        return HashedWords(settings.max_tokens)
    return PretrainedEncoder(settings)


class HashedWords:
    """A word's features are the bits of its hash. The model's text refiner supplies the rest."""

    width = 64

    def __init__(self, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self.device = torch.device("cpu")

    def identities(self) -> dict[str, str]:
        return {_MODEL: "the built-in encoder"}

    def tokenize(self, text: str) -> Tokens:
        words = ["<start>", *re.findall(r"\w+", text.casefold())][: self.max_tokens]
        hashes = (hashlib.blake2b(word.encode(), digest_size=8).digest() for word in words)
        return tuple(int.from_bytes(digest, "little", signed=True) for digest in hashes)

    def load(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device

    def load_on_meta(self, dtype: torch.dtype) -> nn.Module | None:
        self.device = torch.device("meta")
        return None

    def keep_only(self, texts: Sequence[Tokens]) -> None:
        pass

    def encode(self, texts: Sequence[Sequence[int]]) -> Tensor:
        hashes = torch.tensor([token for text in texts for token in text], dtype=torch.int64)
        bits = (hashes[:, None] >> torch.arange(self.width)) & 1
        return (2.0 * bits - 1).to(self.device, non_blocking=True)


class PretrainedEncoder:
    """The last hidden state but one of a transformers model."""

    def __init__(self, settings: TextEncoderSection) -> None:
        from transformers import AutoConfig, AutoTokenizer

        self.settings = settings
        self.subfolders = Subfolders.of(_KEY, settings.path)
        self.config = self._open(AutoConfig, subfolder=self.subfolders.model)
        self.tokenizer = self._open(
            AutoTokenizer, subfolder=self.subfolders.tokenizer, config=self.config
        )
        self.width: int = self.config.get_text_config().hidden_size
        self.model: Any = None
        self.device = torch.device("cpu")
        self._remembered: Callable[[Tokens], Tensor]

    def identities(self) -> dict[str, str]:
        # By what it does, as its files change with the library that saved them.
        behaviour = sorted(self.tokenizer.get_vocab().items()), self.tokenizer(_PROBE)["input_ids"]
        digest = hashlib.sha256(json.dumps(behaviour).encode()).hexdigest()
        return {
            _MODEL: identity(self.settings.path, self.subfolders.model),
            f"the tokenizer of {_MODEL}": f"tokens with the hash {digest[:12]}",
        }

    def tokenize(self, text: str) -> Tokens:
        limit = self.settings.max_tokens
        encoding = self.tokenizer(
            text[: _MOST_CHARACTERS * limit], truncation=True, max_length=limit
        )
        return tuple(encoding["input_ids"])

    def load(self, device: torch.device, dtype: torch.dtype) -> None:
        from transformers import AutoModel, logging

        if not sys.stderr.isatty() or os.environ.get("LOCAL_RANK", "0") != "0":
            logging.disable_progress_bar()
        model = self._open(AutoModel, subfolder=self.subfolders.model, dtype=dtype)
        model = model.get_encoder() if model.config.is_encoder_decoder else model
        model.config.use_cache = False
        self.model, self.device = model.requires_grad_(False).eval().to(device), device
        # A remembered text is encoded alone. In a batch, its last bits would depend on the other
        # texts, and a resumed run, which starts with nothing remembered, would not be exact.
        self._remembered = lru_cache(self.settings.cache)(lambda text: self._run([text])[0].clone())

    def load_on_meta(self, dtype: torch.dtype) -> nn.Module:
        path, trust = self.settings.path, self.settings.trust_remote_code
        model = meta_transformer(_KEY, path, dtype, trust, self.subfolders.model)
        self.model = model.get_encoder() if model.config.is_encoder_decoder else model
        self.model.config.use_cache = False
        self.settings = self.settings.model_copy(update={"cache": 0})  # which only `load` sets up
        return self.model

    def keep_only(self, texts: Sequence[Tokens]) -> None:
        self._remembered = {text: self.encode([text]) for text in texts}.__getitem__
        self.model = None

    def encode(self, texts: Sequence[Sequence[int]]) -> Tensor:
        texts = [text for text in texts if text]  # without a start token, "" has no tokens
        if not texts:
            return torch.empty(0, self.width, device=self.device)
        if self.settings.cache or self.model is None:
            return torch.cat([self._remembered(tuple(text)) for text in texts])
        if self.model.device.type == "cpu":  # alone too, as the encoder cache may remember them
            return torch.cat([self._run([text])[0] for text in texts])
        return torch.cat(self._run(texts))

    def _open(self, loader: Any, **options: Any) -> Any:
        path, trust = self.settings.path, self.settings.trust_remote_code
        try:
            return from_pretrained(loader, _KEY, path, trust_remote_code=trust, **options)
        except UserError:
            if trust or not has_remote_code(_KEY, path, *self.subfolders):
                raise
        raise UserError(
            f"{_KEY}: {path} runs its own code. If you trust it, set trust_remote_code beside this "
            "key."
        )

    def _run(self, texts: Sequence[Sequence[int]]) -> list[Tensor]:
        longest = max(map(len, texts))
        ids = torch.tensor([[*text, *[0] * (longest - len(text))] for text in texts])
        mask = torch.arange(longest) < torch.tensor([len(text) for text in texts])[:, None]
        output = self.model(
            input_ids=ids.to(self.model.device),
            attention_mask=mask.long().to(self.model.device),
            output_hidden_states=True,
        )
        return [row[: len(text)] for row, text in zip(output.hidden_states[-2], texts, strict=True)]
