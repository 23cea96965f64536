"""kohya's `dataset.toml`. Each key is honoured, or refused by name."""

import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ds_train.data.kohya.subset import Subset
from ds_train.errors import UserError
from ds_train.files import read_text
from ds_train.recipe.data_schema import ALPHA, Source
from ds_train.recipe.schema import Recipe

Table = dict[str, Any]
_NUMBER = (int, float)
_RENAMED: dict[str, tuple[str, tuple[type, ...]]] = {
    "num_repeats": ("repeats", (int,)),
    "class_tokens": ("default_caption", (str,)),
    "caption_extension": ("caption_extension", (str,)),
    "caption_prefix": ("caption_prefix", (str,)),
    "caption_suffix": ("caption_suffix", (str,)),
    "shuffle_caption": ("shuffle_tags", (bool,)),
    "keep_tokens": ("keep_tags", (int,)),
    "caption_tag_dropout_rate": ("tag_dropout", _NUMBER),
    "caption_dropout_rate": ("caption_dropout", _NUMBER),
    "flip_aug": ("flip", (bool,)),
    "random_crop": ("random_crop", (bool,)),
    "validation_split": ("holdout", _NUMBER),
}
_MOST = {"num_repeats": 1_000_000, "keep_tokens": 1_000_000}  # the other numbers are shares
_OTHER_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("image_dir", "conditioning_data_dir"), (str,)),
    **dict.fromkeys(("is_reg", "alpha_mask", "bucket_no_upscale", "cache_info"), (bool,)),
    "batch_size": (int,),
    "resolution": (int, list),
}
# With these values, kohya does what we always do.
_AS_WE_DO = {
    "enable_bucket": True,
    "color_aug": False,
    "enable_wildcard": False,
    "caption_separator": ",",
    "caption_dropout_every_n_epochs": 0,
    "token_warmup_step": 0,
    "network_multiplier": 1,
}


def is_toml(path: str) -> bool:
    return path.lower().endswith(".toml") and "://" not in path


def read_toml(source: Source, recipe: Recipe, is_training: bool) -> list[Subset]:
    """One message names all that stands in the way."""
    file = Path(source.path).expanduser()
    try:
        document = tomllib.loads(read_text(file))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{file}: invalid TOML: {error}.") from None
    tables = list(_subset_tables(file, document))
    problems, subsets = list[str](), list[Subset]()
    for dataset, table in tables:
        if not (refused := list(_refused_keys(table))):
            subsets.append(subset := _subset(file, table, dataset))
            refused += _keys_of_other_families(subset, type(source), recipe.family)
        problems += refused
    if is_training:
        problems += _other_batch_sizes([table for _, table in tables], recipe)
    if "resolution" in type(source).model_fields:
        problems += _other_resolutions([table for _, table in tables], recipe)
    if problems:
        listing = "".join(f"\n  {problem}" for problem in dict.fromkeys(problems))
        raise UserError(f"{file} cannot be used as it is:{listing}")
    first_of_each: dict[tuple[int, Path], Subset] = {}
    for subset in subsets:
        if first_of_each.setdefault((subset.dataset, subset.path.resolve()), subset) is not subset:
            raise UserError(f"{file}: a dataset lists {subset.path} twice. Remove one.")
    return [subset for subset in subsets if subset.keys["repeats"]]


def _subset_tables(file: Path, document: Table) -> Iterator[tuple[int, Table]]:
    """Each with its dataset's number, and with the keys that it inherits."""

    def listed(table: Table, key: str) -> list[Table]:
        tables = table.pop(key, None)
        if not (tables and isinstance(tables, list) and all(isinstance(t, dict) for t in tables)):
            raise UserError(
                f"{file} is no dataset config, in which each [[datasets]] has [[datasets.subsets]]."
            )
        return tables

    datasets, general = listed(document, "datasets"), document.pop("general", {})
    if document or not isinstance(general, dict):
        key = next(iter(document), "general")
        raise UserError(f"{file}: '{key}' lies outside [general] and [[datasets]]. Move it there.")
    for number, dataset in enumerate(datasets):
        for subset in listed(dataset, "subsets"):
            yield number, general | dataset | subset


def _refused_keys(table: Table) -> Iterator[str]:
    types = _OTHER_TYPES | {key: kinds for key, (_, kinds) in _RENAMED.items()}
    for key, value in table.items():
        if key in types and type(value) not in types[key]:
            yield f"{key} should be of the type {types[key][-1].__name__}, but is {value!r}."
        elif key in _AS_WE_DO and value != _AS_WE_DO[key]:
            yield f"{key} = {json.dumps(value, default=str)} is not supported. Remove it."
        elif key not in types | _AS_WE_DO:
            yield f"{key} is not supported. Remove it."
        elif key in _RENAMED and type(value) in _NUMBER and not 0 <= value <= _MOST.get(key, 1):
            yield f"{key} should be from 0 to {_MOST.get(key, 1):,}, but is {value}."
    if isinstance(sides := table.get("resolution"), list) and sides != sides[:1] * 2:
        yield f"resolution = {sides} is not supported. Give the side of a square of that area."
    if table.get("alpha_mask") and "conditioning_data_dir" in table:
        yield "alpha_mask and conditioning_data_dir are both masks. Remove one."
    if "image_dir" not in table:
        yield "a subset has no image_dir."


def _subset(file: Path, table: Table, dataset: int) -> Subset:
    keys: Table = {"repeats": 1, "lines": "first"}
    for theirs, (ours, _) in _RENAMED.items():
        if table.get(theirs) or (theirs in table and ours in ("repeats", "caption_dropout")):
            keys[ours] = table[theirs]
    if table.get("bucket_no_upscale"):
        keys["upscale"] = False
    if table.get("alpha_mask"):
        keys["mask"] = ALPHA
    if "conditioning_data_dir" in table:
        keys["mask"] = str(_folder(file, table, "conditioning_data_dir"))
    if size := _resolution(table):
        keys["resolution"] = size
    return Subset(_folder(file, table, "image_dir"), keys, table.get("is_reg", False), dataset)


def _resolution(table: Table) -> int | None:
    stated = table.get("resolution")
    side = stated[0] if stated and isinstance(stated, list) else stated
    return side if isinstance(side, int) else None


def _folder(file: Path, table: Table, key: str) -> Path:
    path = Path(table[key].replace("\\", "/")).expanduser()
    for candidate in (path, file.parent / path):
        if candidate.is_dir():
            return candidate.absolute()
    is_of_windows = re.match("[A-Za-z]:", table[key])
    where = "on this machine" if is_of_windows or path.is_absolute() else "here or beside this file"
    raise UserError(f"{file}: {key}: there is no folder {table[key]} {where}.")


def _keys_of_other_families(subset: Subset, kind: type[Source], family: str) -> Iterator[str]:
    theirs = {ours: key for key, (ours, _) in _RENAMED.items()}
    theirs |= {"upscale": "bucket_no_upscale", "mask": "a mask"}
    for key in sorted(subset.keys.keys() - kind.model_fields.keys() - {"repeats", "holdout"}):
        yield f"{theirs.get(key, key)} does not apply to {family}. Remove it."


def _other_batch_sizes(tables: list[Table], recipe: Recipe) -> Iterator[str]:
    sizes = {table["batch_size"] for table in tables if isinstance(table.get("batch_size"), int)}
    if len(sizes) > 1:
        yield "batch_size differs between its datasets, which share each batch here. Remove it."
    elif sizes - {recipe.train.batch_size}:
        (size,) = sizes
        yield f"batch_size = {size} is not the recipe's. Set train.batch_size={size}, or remove it."


def _other_resolutions(tables: list[Table], recipe: Recipe) -> Iterator[str]:
    sizes = set(filter(None, map(_resolution, tables)))
    if missing := sizes - {each["size"] for each in recipe.data.model_dump()["resolutions"]}:
        yield (
            f"resolution = {min(missing)} is not among the recipe's. Set "
            f"'data.resolutions={sorted(sizes)}', or remove it."
        )
