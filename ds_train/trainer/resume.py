"""Whether a checkpoint can be continued under today's recipe and data."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from ds_train.checkpoint.format import Checkpoint, SourceRecord
from ds_train.data.dataset import IndexedSource
from ds_train.errors import UserError
from ds_train.recipe.loading import settings
from ds_train.recipe.schema import Recipe

# Changing these would make the weights, or the place in the data, mean something else.
_OF_THE_MODEL, _OF_THE_ORDER = ("family", "model.", "lora."), ("run.seed", "data.shuffle_shards")
_IGNORED = ("model.init_", "run.dir")
_NEW_DATA = " To go on from the start of this data, set data.on_change=restart."
_NEW_RUN = (
    "To begin a new run, set run.dir to another folder; "
    "model.init_from={} then starts it from these weights."
)


class Changes(NamedTuple):
    lines: list[str]
    restarts_data: bool


def source_records(sources: Sequence[IndexedSource]) -> list[SourceRecord]:
    return [
        SourceRecord(samples=s.num_samples, fingerprint=s.fingerprint, content=s.content)
        for s in sources
    ]


def check_resume(
    checkpoint: Checkpoint, recipe: Recipe, sources: Sequence[IndexedSource]
) -> Changes:
    """Returns the changes that will be applied, and refuses those that cannot be."""
    stored = completed = checkpoint.manifest.recipe
    with suppress(ValidationError):  # keys that are newer than the checkpoint had their defaults
        completed = type(recipe).model_validate(stored).model_dump(mode="json")
    written, before, now = (
        {".".join(path): value for path, value in settings(values) if value != {}}
        for values in (stored, completed, recipe.model_dump(mode="json"))
    )
    changes = {
        key: f"{key}: {before.get(key, 'unset')} -> {now.get(key, 'unset')}"
        for key in before | now
        if not _is_same(before.get(key), now.get(key)) and not key.startswith(_IGNORED)
    }
    is_new_lora = (stored.get("lora") is None) != (recipe.lora is None)
    fixed = {
        key: line
        for key, line in changes.items()
        if key in written or (is_new_lora and key.startswith("lora."))
    }
    refused = [line for key, line in fixed.items() if key.startswith(_OF_THE_MODEL)]
    of_data = [line for key, line in fixed.items() if key in _OF_THE_ORDER]
    of_data += _changed_sources(checkpoint, sources)
    if refused or (of_data and recipe.data.on_change == "refuse"):
        listing = "".join(f"  {line}\n" for line in (*refused, *of_data))
        way_out = _NEW_RUN.format(recipe.run.dir) + ("" if refused else _NEW_DATA)
        raise UserError(f"{recipe.run.dir} holds a different run:\n{listing}{way_out}")
    return Changes(list(dict.fromkeys([*changes.values(), *of_data])), bool(of_data))


def _changed_sources(checkpoint: Checkpoint, sources: Sequence[IndexedSource]) -> Iterator[str]:
    pairs = zip_longest(checkpoint.manifest.sources, source_records(sources))
    for number, (was, found) in enumerate(pairs):
        if not (was and found and was.is_same_data(found)):
            then, now = (f"{each.samples:,}" if each else "no" for each in (was, found))
            path = f" at {sources[number].path}" if found else ""
            yield f"data.sources.{number}: other data{path} ({then} samples then, {now} now)"


def _is_same(before: object, now: object) -> bool:
    """A relative path is saved as an absolute one, but only for as long as it exists."""
    return before == now or (isinstance(now, str) and before == str(Path(now).absolute()))
