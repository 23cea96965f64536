"""From a kohya folder or a dataset.toml to a plain source for each subset.

The run's stored recipe holds those sources, and so states how the data was read.
"""

import itertools
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from ds_train.data.augmentation.captions import has_trigger
from ds_train.data.kohya.dataset_toml import is_toml, read_toml
from ds_train.data.kohya.folders import read_folders
from ds_train.data.kohya.subset import Subset
from ds_train.data.sources.folders.layouts import Folder
from ds_train.data.sources.folders.listing import identity_by_name
from ds_train.errors import SourceError, UserError
from ds_train.files import read_text
from ds_train.recipe.data_schema import ImageSource, Source, TrainingSource
from ds_train.recipe.schema import Recipe
from ds_train.recipe.validation import validate

SourceT = TypeVar("SourceT", bound=Source)
_OF_THE_WHOLE = {"path", "layout", "split", "weight", "repeats", "prior_loss_weight"}
_OF_THE_SUBJECT = ("trigger", "mask", "holdout")


def with_kohya_subsets(recipe: Recipe, detects: bool) -> Recipe:
    """Unless it `detects`, a folder must state `layout: kohya`."""
    return recipe.with_sources_replaced(lambda source: subsets_of(source, recipe, detects))


def subsets_of(source: SourceT, recipe: Recipe, detects: bool = True) -> list[SourceT]:
    """Any other source stands for itself."""
    is_training = isinstance(source, TrainingSource)
    if is_toml(source.path):
        subsets = read_toml(source, recipe, is_training)
    else:
        subsets = read_folders(source, detects)
    if getattr(source, "prior_loss_weight", 1) != 1 and not any(each.is_reg for each in subsets):
        raise SourceError(
            f"prior_loss_weight: {source.path} has no regularisation images. For a source that "
            "holds those alone, use loss_weight."
        )
    if not (subsets or is_toml(source.path)):
        return [source]
    if all(each.is_reg for each in subsets):
        raise SourceError(f"{source.path} has no images to train on, but for regularisation.")
    subsets = [each for each in subsets if is_training or not each.is_reg]
    sources = [_source_of(subset, source) for subset in subsets]
    _refuse_shared_masks(sources)
    if not isinstance(source, TrainingSource):
        return sources
    is_weighted = any(each.weight for each in recipe.data.sources)
    mixed = _mixed(source, subsets, sources, is_weighted)
    return [each.model_copy(update=keys) for each, keys in zip(sources, mixed, strict=True)]


def _source_of(subset: Subset, whole: SourceT) -> SourceT:
    """What the recipe states outranks what the subset does."""
    kind, stated = type(whole), whole.model_dump(exclude_unset=True, exclude=_OF_THE_WHOLE)
    if "ignore" in subset.keys:  # they hold the stated ones
        del stated["ignore"]
    if subset.is_reg:
        stated = {key: value for key, value in stated.items() if key not in _OF_THE_SUBJECT}
    elif whole.mask_folder:
        stated["mask"] = str(_masks_of(subset.path, Path(whole.mask_folder)))
    keys = {key: value for key, value in subset.keys.items() if key in kind.model_fields}
    keys |= {"path": str(subset.path), "layout": "files", "recursive": False} | stated
    source = validate(kind, keys, lambda _: whole.path)
    if isinstance(source, ImageSource) and not subset.is_reg and _has_words_in_common(source):
        return source.model_copy(update={"trigger": source.default_caption})
    return source


def _masks_of(subset: Path, masks: Path) -> Path:
    """They may be sorted into folders as their images are."""
    places = (masks / subset.parent.name / subset.name, masks / subset.name)
    return next(filter(Path.is_dir, places), masks)


def _refuse_shared_masks(sources: Sequence[Source]) -> None:
    owners: dict[tuple[str, str], str] = {}
    for source in sources:
        if not (masks := source.mask_folder):
            continue
        for name in Folder.of_source(Path(source.path), source).images:
            if (other := owners.setdefault((masks, Path(name).stem), source.path)) != source.path:
                raise SourceError(
                    f"mask: {name} in {source.path} and its namesake in {other} would get the same "
                    f"mask. Sort {masks} into folders that are named as theirs."
                )


def _has_words_in_common(source: ImageSource) -> bool:
    """Whether all captions have the folder's words, which an export can then name."""
    words = source.default_caption
    if source.trigger or not words or not re.search(r"\w", words):
        return False
    folder = Folder.of_source(Path(source.path), source)
    for text, record in map(folder.caption_files, folder.captioned):
        with suppress(UserError):  # reading the sample reports it
            lines = read_text(folder.path / text, source.encoding).strip() if text else ""
            captions = [lines] if source.lines == "whole" else lines.split("\n")
            if not record and all(has_trigger(caption, words) for caption in captions):
                continue
        return False
    return True


def _mixed(
    whole: TrainingSource, subsets: Sequence[Subset], sources: Sequence[Any], is_weighted: bool
) -> list[dict[str, Any]]:
    """Each subset's keys of mixing. As in kohya, a dataset's regularisation images are taken as
    often as all its others."""
    if whole.mandatory and len(subsets) > 1:
        raise SourceError(f"mandatory: {whole.path} has several subsets. Make each a source.")
    sizes, holdouts = _sizes_and_holdouts(sources)
    repeats = [each.repeats * whole.repeats for each in sources]
    named = Path(whole.path).expanduser().absolute()
    if "repeats" in whole.model_fields_set and [each.path for each in subsets] == [named]:
        repeats = [whole.repeats]  # in place of the number in its own name
    counts = [size * each for size, each in zip(sizes, repeats, strict=True)]
    for dataset in {each.dataset for each in subsets if each.is_reg}:
        own = [n for n, each in enumerate(subsets) if each.dataset == dataset]
        reg = [n for n in own if subsets[n].is_reg]
        if total := sum(counts[n] for n in own if n not in reg):
            for n, count in zip(reg, _apportioned(total, [counts[n] for n in reg]), strict=True):
                counts[n], repeats[n] = count, count / sizes[n]
    whole_weight = (whole.weight or 1.0) / sum(counts)
    return [
        {
            "repeats": repeats[n],
            "weight": whole_weight * counts[n] if is_weighted else None,
            "holdout": holdouts[n],
            "loss_weight": whole.loss_weight * (whole.prior_loss_weight if subset.is_reg else 1),
        }
        for n, subset in enumerate(subsets)
    ]


def _apportioned(total: float, shares: Sequence[float]) -> list[int]:
    """Whole numbers that add up to it, unless a share would get none."""
    ends = [round(total * end / sum(shares)) for end in itertools.accumulate(shares, initial=0)]
    return [max(stop - start, 1) for start, stop in itertools.pairwise(ends)]


def _sizes_and_holdouts(sources: Sequence[Any]) -> tuple[list[int], list[float]]:
    """A subset may be too small to spare an image, as long as another is not."""
    sizes, held_out = [], []
    for source in sources:
        if not (names := Folder.of_source(Path(source.path), source).images):
            raise SourceError(f"{source.path} holds no images of its own, only subfolders.")
        count = sum(identity_by_name(name) < source.holdout for name in names)
        held_out.append(count if count < len(names) else 0)
        sizes.append(min(len(names) - held_out[-1], source.limit or len(names)))
    pairs = zip(sources, held_out, strict=True)
    return sizes, [each.holdout if count or not any(held_out) else 0.0 for each, count in pairs]
