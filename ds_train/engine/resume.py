"""Whether a checkpoint can be continued under today's recipe and data."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from ds_train.data.dataset import IndexedSource
from ds_train.engine.checkpoint import Checkpoint, SourceRecord
from ds_train.errors import UserError
from ds_train.recipe.loading import settings
from ds_train.recipe.schema import Recipe

# Changing these would make the weights, or the place in the data, mean something else.
_FIXED = ("family", "model.", "run.seed", "data.shuffle_shards")
_IGNORED = ("model.init_", "run.dir")
_WAY_OUT = (
    "To begin a new run, set run.dir to another folder; "
    "model.init_from={} then starts it from these weights."
)


def source_records(sources: Sequence[IndexedSource]) -> list[SourceRecord]:
    return [SourceRecord(samples=s.num_samples, fingerprint=s.fingerprint) for s in sources]


def check_resume(
    checkpoint: Checkpoint, recipe: Recipe, sources: Sequence[IndexedSource]
) -> list[str]:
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
    refused = [line for key, line in changes.items() if key.startswith(_FIXED) and key in written]
    if (was := checkpoint.manifest.sources) != (found := source_records(sources)):
        sizes = [" + ".join(f"{record.samples:,}" for record in each) for each in (was, found)]
        refused.append(f"data.sources: other shards ({sizes[0]} samples then, {sizes[1]} now)")
    if refused:
        listing = "".join(f"  {line}\n" for line in refused)
        raise UserError(
            f"{recipe.run.dir} holds a different run:\n{listing}{_WAY_OUT.format(recipe.run.dir)}"
        )
    return list(changes.values())


def _is_same(before: object, now: object) -> bool:
    """A relative path is saved as an absolute one, but only for as long as it exists."""
    return before == now or (isinstance(now, str) and before == str(Path(now).absolute()))
