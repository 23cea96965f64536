"""A resumed run keeps the defaults that it began with. Imports no torch.

A manifest's `defaults` numbers those of the release that began its run. To change the default of a
key, or a value in a bundled recipe, raise `DEFAULTS_VERSION` and list the former value here.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ds_train.recipe.data_schema import Source
from ds_train.recipe.names import HubName
from ds_train.recipe.schema import Recipe

DEFAULTS_VERSION = 6
KOHYA_FOLDERS_SINCE = 4
"""Before it, the number in `10_dog` meant nothing to `layout: auto`."""
PREFERENCE_FOLDERS_SINCE = 6
"""Before it, `chosen/` and `rejected/` meant nothing to it."""
_GEMMA, _FLUX = "google/gemma-2-2b", "black-forest-labs/FLUX.1-dev"
_LUMINA = "Alpha-VLLM/Lumina-Image-2.0"
_MOSAIC = "ds_train.data.scene_modalities:mosaic_colors"
MOVED_FUNCTIONS = {_MOSAIC: "ds_train.data.sources.builtin.scene_modalities:mosaic_colors"}
"""Of ours, that stored recipes name."""


def _recomputing(micro_batch_tokens: int) -> str:
    others = "activation_checkpointing: true, compile: false"
    return f"train={{micro_batch_tokens: {micro_batch_tokens}, {others}}}"


# Overrides that apply right after a bundled recipe's own file, or under "" before any file.
_DEFAULTS_1 = {
    "": ["train={fp32_reduce: false, compile: false}"],
    "bagel/finetune": [_recomputing(11_520)],
    "bagel/lora": [_recomputing(12_288)],
    "bagel/pretrain": [_recomputing(36_864)],
    "llada2/mini": [_recomputing(2048), "deepspeed=zero3_offload"],
    "llada_o/finetune": [_recomputing(36_864)],
    "lumina/finetune": [
        _recomputing(69_632),
        "train={fp32_reduce: true, steps: 100000}",
        "checkpoint.every=500",
        f"encoders={{text: {{path: {_GEMMA}}}, vae: {{path: {_FLUX}}}}}",
    ],
    "lumina/lora": [
        _recomputing(8704),
        "train.fp32_reduce=false",
        "flow.pooled_weight=1",
        "data.pooled_buckets=false",
    ],
    "modus/lora": ["model.init_from=mqye/modus-16mod-stage3"],
    "modus/stage1": [_recomputing(14_336)],
    "modus/stage3": [_recomputing(16_384)],
    "modus/tiny": [f"validation.decoders.mosaic='{_MOSAIC}'"],
    "nanovlm/460m": [
        _recomputing(8192),
        "train={micro_batch_tiles: 96, activation_checkpointing: false}",
    ],
    "nanovlm/smolvlm": [_recomputing(4096)],
}
_DEFAULTS_2 = {
    "": ["checkpoint.every_minutes=null"],
    "llada2/mini": ["checkpoint.keep=1"],
    "llada2/smollm2": ["checkpoint.keep=1"],
    "llada_o/smollm2": ["checkpoint.keep=1", "text.fill=4"],
    "llada_o/tiny": ["text.fill=16"],
    "nanovlm/smollm2": ["checkpoint.keep=1"],
}
_DEFAULTS_4 = {
    "llada2/mini": ["parallel.experts=1"],
    "llada2/flash": ["train.batch_size=16", "optimizer.lr=1e-5", "schedule.warmup_ratio=0.03"],
}
_OVERRIDES = {1: _DEFAULTS_1, 2: _DEFAULTS_2, 3: {}, 4: _DEFAULTS_4, 5: {}}
# Of sections that only some recipes have, up to version 2: (family or "", section, key).
_SECTIONS_2 = {("", "export", "ema"): False, ("llada_o", "text", "fill"): 1}
_SECTIONS_5 = {("llada2", "chat", "plain_text"): False}
# Keys whose default is not what happened before they existed, in the same form.
_BEFORE_THE_KEY = {
    ("", "data", "max_skipped"): 0.5,
    ("", "export", "checkpoint"): "last",
    ("llada2", "diffusion", "fill_token"): "eos",
    ("modus", "data", "missing_target"): "skip",
}
_WITH_SOURCES = ("data", "validation")
FORMER_READING: dict[str, Any] = {"stream": False, "ignore": ("*.heic", "*.heif")}
"""Every source of a run with the first defaults has these keys, whatever its kind."""
# Lumina's repository holds copies of the encoders with which earlier caches were made.
_COPIES = {_GEMMA: f"{_LUMINA}/text_encoder", f"{_FLUX}/vae": f"{_LUMINA}/vae"}
_FIRST_WORDING = {
    "; save that file again as UTF-8": "; set the source's 'encoding', or --encoding when packing",
    "cell holds neither an image nor": "is neither a picture nor",
    "images for one edit": "pictures for one edit",
    "no image to pair with": "no picture to pair with",
}


def defaults_version(run: Path) -> int:
    """That with which the folder's run began, or today's."""
    manifest = _latest_manifest(run)
    return manifest.get("defaults", 1) if manifest else DEFAULTS_VERSION


def former_defaults(version: int) -> Mapping[str, Sequence[str]]:
    defaults: dict[str, list[str]] = {}
    for later in reversed(range(version, DEFAULTS_VERSION)):
        for name, overrides in _OVERRIDES[later].items():
            defaults.setdefault(name, []).extend(overrides)
    return defaults


def stored_paths(run: Path) -> set[str]:
    """Of the sources that the folder's run has used. It goes on reading them as it did."""
    recipe = _latest_manifest(run).get("recipe", {})
    return {
        each["path"] for name in _WITH_SOURCES for each in recipe.get(name, {}).get("sources", ())
    }


def _latest_manifest(run: Path) -> dict[str, Any]:
    for manifest in sorted(run.glob("checkpoints/step-*/manifest.json"), reverse=True):
        with suppress(OSError, ValueError):  # resuming deals with damage
            if isinstance(values := json.loads(manifest.read_bytes()), dict):
                return values
    return {}


def with_former_behaviour(recipe: Recipe, version: int) -> Recipe:
    """For a run that has former defaults. A key that its user has set since then applies."""
    former: dict[tuple[str, str, str], Any] = {**_SECTIONS_2} if version <= 2 else {}
    former |= _SECTIONS_5 if version <= 5 else {}
    for (family, name, key), value in (former | (_BEFORE_THE_KEY if version == 1 else {})).items():
        section = getattr(recipe, name) if family in ("", recipe.family) else None
        if section and key not in section.model_fields_set:
            recipe = recipe.model_copy(update={name: section.model_copy(update={key: value})})
    return recipe.with_sources_replaced(_with_former_reading) if version == 1 else recipe


def _with_former_reading(source: Source) -> list[Source]:
    unset = FORMER_READING.keys() - source.model_fields_set
    return [source.model_copy(update={key: FORMER_READING[key] for key in unset})]


def with_newer_keys(stored: dict[str, Any]) -> dict[str, Any]:
    """A stored recipe, with the keys that it predates set to what its run did."""
    for (family, name, key), value in (_BEFORE_THE_KEY | _SECTIONS_5).items():
        if family in ("", stored.get("family")) and stored.get(name):
            stored = stored | {name: {key: value} | stored[name]}
    for name in _WITH_SOURCES:
        if sources := stored.get(name, {}).get("sources"):
            filled = [FORMER_READING | each for each in sources]
            stored = stored | {name: stored[name] | {"sources": filled}}
    return stored


def first_counts_by_source(totals: tuple[int, int], num_sources: int) -> list[tuple[int, int]]:
    """For a checkpoint that has only the totals of its samples and tokens."""
    return [totals if num_sources == 1 else (0, 0)] * num_sources


def as_first_validated(sections: dict[str, Any]) -> dict[str, Any]:
    """A best checkpoint's basis covers a family's keys that differ from their first defaults."""
    for name, key, first in (("text", "fill", 1), ("chat", "plain_text", False)):
        if sections.get(name, {}).get(key) == first:
            own = {other: value for other, value in sections[name].items() if other != key}
            sections = {k: v for k, v in (sections | {name: own}).items() if k != name or own}
    return sections


def as_first_listed(row: dict[str, Any]) -> dict[str, Any]:
    """A folder's digest, which checkpoints and caches hold, covers why a sample is skipped, and
    its record with each number as Python spells it."""
    if "problem" in row:
        problem = row["problem"]
        for words, first in _FIRST_WORDING.items():
            problem = problem.replace(words, first)
        return {"problem": problem}
    return row | {"texts": row["texts"] | {"json": json.dumps(json.loads(row["texts"]["json"]))}}


def is_same_setting(then: str | None, now: str | None) -> bool:
    """Of a cache. Earlier ones name an encoder without its commit."""
    if then == now or not (then and now and (name := HubName.of(now))):
        return then == now
    return str(name._replace(revision=None)) in (then, _COPIES.get(then))
