"""LLaDA2 for `ds-train check`: a conversation with its masked tokens, which alone carry loss."""

from ds_train.data.records.tokenizers import Tokenizer
from ds_train.families.llada2.batches import Example
from ds_train.families.showing import token_runs
from ds_train.family import Shown


def show(tokenizer: Tokenizer, example: Example) -> list[Shown]:
    ids, masked, _ = example.noised
    return token_runs(tokenizer, ids, masked, masked)
