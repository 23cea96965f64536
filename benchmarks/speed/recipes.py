"""Each family's recipe at the benchmark's sizes, with the files that it names.

A baseline reads the same recipe for its data, its optimizer's settings and its precision.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from benchmarks.speed import inputs, sizes
from benchmarks.speed.sizes import Values
from ds_train.families import load_recipe
from ds_train.families.lumina.recipe import POOLING

NUM_SAMPLES = 128
INSTANCE_IMAGES = 8
WHOLE_STEP = 1_000_000  # a micro-batch that holds the whole step, as the baseline's does
LUMINA_TRAINING = {
    "family": "lumina",
    "flow": {"timesteps": "lognorm"},
    "optimizer": {"lr": 2e-4, "eps": 1e-15, "clip": 2.0},
    "ema": {"decay": 0.95},
}
BAGEL_TRAINING = {
    "family": "bagel",
    "optimizer": {"lr": 1e-4, "eps": 1e-15},
    "ema": {"decay": 0.9999},
}


@dataclass
class Recipes:
    work: Path
    sizes: sizes.Sizes
    rows: list[dict[str, str]]
    """Questions and answers."""

    def write(self, name: str, recipe: Values, **sections: Values) -> Path:
        """For the same work on both sides, so our encoders run at every visit too.

        The run is ended from outside, so that no checkpoint is ever written.
        """
        common = {
            "train": {"steps": 100_000},
            "data": {"workers": self.sizes.workers, "encoder_cache_gib": 0},
            "checkpoint": {"every": 0},
        }
        return self._write(name, recipe, common, sections)

    def write_bundled(self, name: str, bundled: str, sized: Values, **sections: Values) -> Path:
        """A bundled recipe as it ships, but for the sizes and paths in `sized`, and previews."""
        return self._write(name, {"extends": bundled, "sample": {"prompts": []}}, sized, sections)

    def _write(self, name: str, recipe: Values, *layers: Values) -> Path:
        common = {"train": {"precision": self.sizes.precision}, "log": {"every": 1}}
        for changes in (common, *layers):
            recipe = recipe | {key: recipe.get(key, {}) | new for key, new in changes.items()}
        (file := self.work / f"{name}.yaml").write_text(yaml.safe_dump(recipe))
        return file

    @cached_property
    def tokenizer(self) -> Any:
        return inputs.train_tokenizer(self.rows)

    @cached_property
    def tokenizer_folder(self) -> str:
        self.tokenizer.save_pretrained(folder := self.work / "tokenizer")
        return str(folder)

    def engine(self) -> Values:
        """Lumina without its encoders, whose time would hide the engine's."""
        size = self.sizes.lumina
        side = size.side // 8  # as many pixels as there would be latents
        return LUMINA_TRAINING | {
            "model": size.transformer,
            "encoders": {"text": {"path": "builtin"}, "vae": None},
            "data": {"sources": ["builtin:scenes"], "resolutions": [_square(side)]},
            "train": {"batch_size": 8, "micro_batch_tokens": WHOLE_STEP},
        }

    def data_parallel(self) -> Values:
        """Without an EMA, which DDP would keep in full on each rank."""
        images, patches = self.sizes.images_per_micro_batch, (self.sizes.lumina.side // 16) ** 2
        train = {
            "batch_size": sizes.RANKS * sizes.MICRO_BATCHES * images,
            "micro_batch_tokens": images * (patches + patches // POOLING**2),
        }
        return self.engine() | {"train": train, "ema": {}}

    def lumina_weights(self, name: str, size: sizes.Lumina, tokenizer: Any = None) -> Path:
        torch.manual_seed(0)
        folder = self.work / name
        inputs.write_lumina(folder, size, tokenizer or self.tokenizer, self.sizes.device)
        torch.cuda.empty_cache()
        return folder

    def lumina(self) -> Values:
        size = self.sizes.lumina
        recipe = self.sized_lumina(self.lumina_weights("lumina", size), size)
        recipe["encoders"]["text"]["cache"] = 0
        recipe["train"]["micro_batch_tokens"] = WHOLE_STEP
        return LUMINA_TRAINING | recipe

    def sized_lumina(self, weights: Path, size: sizes.Lumina, count: int = NUM_SAMPLES) -> Values:
        rng = np.random.default_rng(0)
        samples = [
            {
                "jpg": inputs.photo(size.side * 4 // 3, size.side, number % inputs.NUM_PHOTOS),
                "txt": inputs.caption(row, size.caption_words, rng),
            }
            for number, row in enumerate(self.rows[:count])
        ]
        shards = inputs.write_shards(self.work / f"{weights.name}-{size.side}px", samples)
        return _lumina_files(weights, size, shards) | {"train": {"batch_size": size.batch_size}}

    def dreambooth(self, name: str, has_captions: bool) -> Values:
        """A folder of images with one caption, or one each. The warm-up covers the first epoch."""
        size, shrink = self.sizes.dreambooth.lumina, self.sizes.dreambooth.shrink
        (folder := self.work / f"{name}-images").mkdir()
        for number in range(INSTANCE_IMAGES):
            image = inputs.photo(2 * size.side, 2 * size.side, number)
            (folder / f"{number}.jpg").write_bytes(image)
            (folder / f"{number}.txt").write_text(
                f"a photo of sks dog{' indoors' * shrink * number if has_captions else ''}"
            )
        weights = self.lumina_weights(name, size, inputs.phrase_tokenizer(shrink))
        shipped = load_recipe("lumina/lora", ["data.sources=[unread]"])
        rank = shipped.lora.rank // shrink
        return _lumina_files(weights, size, str(folder)) | {"lora": {"rank": rank}}

    def nanovlm(self) -> Values:
        size, rng = self.sizes.nanovlm, np.random.default_rng(0)
        max_side = 4 * size.vision["tile_size"]
        samples = [
            {
                "jpg": inputs.any_photo(max_side // 2, rng),
                "json": inputs.conversation(
                    rng.choice(self.rows, 1 + rng.integers(size.max_exchanges))
                ),
            }
            for _ in range(NUM_SAMPLES)
        ]
        language = inputs.write_llama_config(self.work / "llama", size.language, self.tokenizer)
        return {
            "family": "nanovlm",
            "model": {"vision": size.vision, "language": language, "pretrained": False},
            "images": {"max_side": max_side, "enlarge": True},
            "data": {"sources": [inputs.write_shards(self.work / "conversations", samples)]},
            "train": {"batch_size": size.batch_size, "micro_batch_tokens": WHOLE_STEP},
            "optimizer": {"lr": 5e-5, "betas": [0.9, 0.999], "weight_decay": 0.01},
        }

    def llada2(self) -> Values:
        size = self.sizes.llada2
        return {
            "family": "llada2",
            "model": size.model | {"tokenizer": self.tokenizer_folder},
            "diffusion": {"fill": "full"},
            "data": {"sources": [inputs.write_rows(self.work / "questions.jsonl", self.rows)]},
            "train": {"batch_size": size.batch_size, "micro_batch_tokens": 2048},
            "optimizer": {"lr": 1e-5, "betas": [0.9, 0.999], "weight_decay": 0.1},
        }

    def unified(self) -> Values:
        recipe = self.sized_unified("unified", self.sizes.unified, NUM_SAMPLES // 2)
        recipe["train"]["micro_batch_tokens"] = WHOLE_STEP
        return BAGEL_TRAINING | recipe

    def sized_unified(self, name: str, size: sizes.Unified, count: int) -> Values:
        """BAGEL's three tasks, equally weighted."""
        rng, words = np.random.default_rng(0), self.sizes.lumina.caption_words
        tasks: dict[str, list[Values]] = {"draw": [], "edit": [], "answer": []}
        for row in self.rows[:count]:
            image, text = inputs.any_photo(size.side, rng), inputs.caption(row, words, rng)
            instruction = inputs.caption(row, (4, 20), rng)
            tasks["draw"].append({"jpg": image, "txt": text})
            pair = {"src_img.jpg": image, "edited_img.jpg": image}
            tasks["edit"].append(pair | {"txt": instruction})
            tasks["answer"].append({"jpg": image, "json": inputs.conversation([row])})
        sources = [
            {"path": inputs.write_shards(self.work / f"{name}-{task}", samples), "task": task}
            for task, samples in tasks.items()
        ]
        torch.manual_seed(0)
        unpublished = {"path": None}
        return {
            "model": {
                "language": size.language | unpublished,
                "vision": size.vision | unpublished,
                "tokenizer": self.tokenizer_folder,
            },
            "encoders": {"vae": inputs.write_vae(self.work / f"{name}-vae", size.vae_width)},
            "images": size.images,
            "data": {"sources": sources},
            "train": {"batch_tokens": size.batch_tokens},
        }

    def loader(self) -> Values:
        samples = [
            {"jpg": inputs.photo(2048, 1536, number % inputs.NUM_PHOTOS), "txt": row["question"]}
            for number, row in enumerate(self.rows[:NUM_SAMPLES])
        ]
        shards = inputs.write_shards(self.work / "photos", samples)
        return {
            "family": "lumina",
            "encoders": {"text": {"path": "builtin"}},
            "data": {"sources": [shards], "resolutions": [_square(512)]},
            "train": {"batch_size": 8},
        }


def _lumina_files(weights: Path, size: sizes.Lumina, source: str) -> Values:
    text = {"path": str(weights / "text_encoder"), "max_tokens": size.max_tokens}
    return {
        "model": size.transformer | {"init_from": str(weights / "transformer")},
        "encoders": {"text": text, "vae": {"path": str(weights / "vae")}},
        "data": {"sources": [source], "resolutions": [_square(size.side)]},
    }


def _square(side: int) -> Values:
    """diffusers' transformer takes one size in a batch, so both sides get one bucket."""
    return {"size": side, "buckets": [f"{side}x{side}"]}
