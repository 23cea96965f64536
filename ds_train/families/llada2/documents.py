"""Plain text: a document is cut between tokens into pieces, each of which is a sample.

Its measures say where each piece lies, so a visit tokenises no more than its own.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ds_train.data.records import columns
from ds_train.data.records.chat import Chat
from ds_train.data.records.conversations import Tokens, refuse_other_meanings
from ds_train.data.records.messages import as_text
from ds_train.data.records.parsing import decode_text, parse_record, without_missing
from ds_train.data.samples import Sample, Visit
from ds_train.errors import FilteredOut, SkipSample

_MARK = 0  # opens its measures, where a conversation has its length
_CHARACTERS_PER_TOKEN = 8  # the most that are tokenised to fill a piece


class Document(NamedTuple):
    text: str
    continues: bool


class Piece(NamedTuple):
    start: int
    stop: int
    """Both in characters."""
    length: int
    """In tokens, with the one before its text and any EOS padding."""


def is_document(measures: Sequence[int]) -> bool:
    return bool(measures) and measures[0] == _MARK


def count_pieces(measures: Sequence[int]) -> int:
    return len(measures) // len(Piece._fields) if is_document(measures) else 1


def piece_of(visit: Visit) -> Piece:
    first = 1 + visit.piece * len(Piece._fields)
    return Piece(*visit.measures[first : first + len(Piece._fields)])


@dataclass(frozen=True)
class Documents:
    chat: Chat
    block_size: int
    are_learned: bool

    def read(self, sample: Sample) -> Document | None:
        """None for a conversation, or for what is meant to be one."""
        if not self.are_learned:
            return None
        files = sample.files
        stored = parse_record(files["json"]) if "json" in files else {}
        record = without_missing(stored)
        if not record.keys().isdisjoint((*columns.OF_TASKS, *columns.QUESTIONS)):
            return None
        if "txt" not in files and "text" not in stored:
            return None
        refuse_other_meanings(record)
        text = decode_text(files["txt"], "txt") if "txt" in files else record.get("text", "")
        if not (text := as_text(text)).strip():
            raise FilteredOut("its text is blank")
        return Document(text, record.get(columns.CONTINUES) is True)

    def measure(self, document: Document) -> list[int]:
        return [_MARK, *(number for piece in self._pieces(document) for number in piece)]

    def tokenize(self, sample: Sample) -> tuple[Tokens, int]:
        """And where the EOS padding starts. A token is put first, to predict the text from."""
        document, piece, tokenizer = self.read(sample), piece_of(sample.visit), self.chat.tokenizer
        assert document
        own, _ = self.chat.encode_plain(document.text[piece.start : piece.stop])
        ids = np.full(piece.length, tokenizer.eos_token_id)
        ids[0] = tokenizer.eos_token_id if tokenizer.bos_token is None else tokenizer.bos_token_id
        ids[1 : 1 + len(own)] = own
        return Tokens(ids, np.arange(len(ids)) > 0), 1 + len(own)

    def _pieces(self, document: Document) -> Iterator[Piece]:
        text, start, limit = document.text, 0, self.chat.settings.max_tokens
        while start < len(text):
            window = text[start : start + _CHARACTERS_PER_TOKEN * limit]
            _, ends = self.chat.encode_plain(window)
            length = 1 + len(ends) + (not document.continues)
            if start + len(window) == len(text) and length <= limit:
                padded = min(math.ceil(length / self.block_size) * self.block_size, limit)
                yield Piece(start, len(text), length if document.continues else padded)
                return
            size, count = self._longest_start(window, ends[:-1][: limit - 1], limit - 1)
            yield Piece(start, start + size, 1 + count)
            start += size

    def _longest_start(self, text: str, ends: Sequence[int], room: int) -> tuple[int, int]:
        """Its characters and its tokens. Cut off, a text may take other tokens than it did."""
        for end in reversed(ends):
            if (
                end < len(text)
                and 0 < (count := len(self.chat.encode_plain(text[:end])[0])) <= room
            ):
                return end, count
        raise SkipSample(f"its text cannot be cut into pieces of chat.max_tokens ({room + 1:,})")
