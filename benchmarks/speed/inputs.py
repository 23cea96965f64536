"""Makes what the cases train on and start from: images, texts, a tokenizer and random weights."""

import io
import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import webdataset
from PIL import Image

from benchmarks.speed import sizes
from ds_train.families.lumina.architecture import PUBLISHED_KEYS
from ds_train.families.lumina.recipe import SYSTEM_PROMPTS

NUM_SHARDS = 8  # webdataset gives each worker whole shards
NUM_PHOTOS = 6  # of each size; nothing remembers a decoded image, so they may repeat
VOCABULARY = 2048
ASPECTS = ((4, 3), (3, 4), (1, 1), (16, 9), (3, 2), (2, 1))


@cache
def photo(width: int, height: int, number: int) -> bytes:
    """Detail at every scale, mostly in the brightness, which compresses as a photograph does."""
    rng = np.random.default_rng(number)
    pixels = np.full((4, 4, 3), 128, np.uint8)
    for shrink, depth in ((256, 45), (64, 25), (16, 15), (4, 9), (1, 4)):
        size = max(width // shrink, 2), max(height // shrink, 2)
        smooth = np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC))
        detail = rng.standard_normal((size[1], size[0], 3 if shrink >= 64 else 1), np.float32)
        pixels = (smooth + depth * detail).clip(0, 255).astype(np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def any_photo(long_side: int, rng: np.random.Generator) -> bytes:
    aspect = ASPECTS[rng.integers(len(ASPECTS))]
    return photo(*(long_side * side // max(aspect) for side in aspect), 0)


def caption(row: dict[str, str], words: tuple[int, int], rng: np.random.Generator) -> str:
    return " ".join(f"{row['question']} {row['answer']}".split()[: rng.integers(*words)])


def conversation(rows: Iterable[dict[str, str]]) -> dict[str, Any]:
    return {"texts": [{"user": row["question"], "assistant": row["answer"]} for row in rows]}


def write_shards(folder: Path, samples: list[dict[str, Any]]) -> str:
    folder.mkdir()
    for shard in range(NUM_SHARDS):
        with (
            (folder / f"{shard}.tar").open("wb") as file,
            webdataset.TarWriter(file) as writer,
        ):
            for number in range(shard, len(samples), NUM_SHARDS):
                writer.write({"__key__": f"{number:06d}", **samples[number]})
    return str(folder)


def write_rows(file: Path, rows: list[dict[str, str]]) -> str:
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return str(file)


def train_tokenizer(rows: list[dict[str, str]]) -> Any:
    from tokenizers import ByteLevelBPETokenizer, Tokenizer, processors
    from transformers import PreTrainedTokenizerFast

    texts = [*(text for row in rows for text in row.values()), *[SYSTEM_PROMPTS["base"]] * 50]
    trained = ByteLevelBPETokenizer()
    special = ["<pad>", "<bos>", "<|im_end|>"]
    trained.train_from_iterator(texts, VOCABULARY, special_tokens=special, show_progress=False)
    tokenizer = Tokenizer.from_str(trained.to_str())
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<bos> $A", special_tokens=[("<bos>", 1)]
    )
    names = dict(zip(("pad_token", "bos_token", "eos_token"), special, strict=True))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names)


def phrase_tokenizer(words_per_token: int) -> Any:
    """For a prompt that shrinks with the model. Only the number of tokens matters."""
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({"<pad>": 0, "<bos>": 1, "<unk>": 2}, "<unk>"))
    phrase = Regex(rf"(\S+\s*){{1,{words_per_token}}}")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(phrase, "isolated")
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<bos> $A", special_tokens=[("<bos>", 1)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<bos>")


def write_vae(folder: Path, width: int) -> str:
    """FLUX's, which is 128 wide."""
    from diffusers import AutoencoderKL

    AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(width, 2 * width, 4 * width, 4 * width),
        layers_per_block=2,
        latent_channels=16,
        norm_num_groups=max(width // 4, 2),
        scaling_factor=0.3611,
        shift_factor=0.1159,
        use_quant_conv=False,
        use_post_quant_conv=False,
    ).save_pretrained(folder)
    return str(folder)


def write_lumina(folder: Path, size: sizes.Lumina, tokenizer: Any, device: str) -> None:
    """A diffusers pipeline's folders. Unlike a new Lumina's, these weights hold no zeros, which
    would hide the blocks from the loss."""
    from diffusers import Lumina2Transformer2DModel
    from transformers import Gemma2Config, Gemma2Model, logging

    logging.disable_progress_bar()
    shape = {PUBLISHED_KEYS["diffusers"][key]: value for key, value in size.transformer.items()}
    with torch.device(device):  # a GPU draws billions of weights much sooner
        transformer = Lumina2Transformer2DModel(**shape, cap_feat_dim=size.gemma["hidden_size"])
        gemma = Gemma2Model(Gemma2Config(**size.gemma, vocab_size=len(tokenizer)))
    transformer.bfloat16().save_pretrained(folder / "transformer", max_shard_size="20GB")
    gemma.bfloat16().save_pretrained(folder / "text_encoder")
    tokenizer.save_pretrained(folder / "text_encoder")
    write_vae(folder / "vae", size.vae_width)


def write_llama_config(folder: Path, values: dict[str, Any], tokenizer: Any) -> str:
    from transformers import LlamaConfig

    config = LlamaConfig(**values, tie_word_embeddings=True, max_position_embeddings=8192)
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
