"""Opens tokenizers, and runs them on texts of any length."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ds_train.checkpoint.pretrained import fetch, find_files, from_pretrained, loading, read_config
from ds_train.errors import UserError
from ds_train.recipe.family_schema import BUILTIN_TOKENIZER

Tokenizer = Any  # one of transformers' fast tokenizers

TOKENIZER_FILES = ("tokenizer*", "*_tokens*.json", "vocab.*", "merges.txt", "chat_template.*")
CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
# With the tags for tools and reasoning that Hermes and Qwen add to ChatML.
CHATML = (
    "{% if tools %}<|im_start|>system\n<tools>\n{% for tool in tools %}{{ tool | tojson }}\n"
    "{% endfor %}</tools><|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SPARE_TOKENS = 64  # those near a cut may differ from the whole text's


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


def first_tokens(tokenizer: Tokenizer, text: str, count: int, **options: Any) -> tuple[Any, bool]:
    """The encoding of enough of the text to exceed `count` tokens, and whether that is all of it.

    A tokenizer takes hundreds of bytes for each character.
    """
    length = 16 * (count + _SPARE_TOKENS)
    while True:
        encoding = tokenizer(text[:length], verbose=False, **options)
        if length >= len(text) or len(encoding["input_ids"]) > count + _SPARE_TOKENS:
            return encoding, length >= len(text)
        length *= 4


def _byte_tokenizer() -> Tokenizer:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=CHATML_TOKENS[1])
