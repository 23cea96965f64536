"""Whether a checkpoint can be continued under today's recipe, data and encoders."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ds_train.checkpoint.format import Change, Checkpoint, SourceRecord
from ds_train.checkpoint.pretrained import replaced_models
from ds_train.data.dataset import IndexedSource
from ds_train.errors import UserError
from ds_train.families import load_family, restore_recipe
from ds_train.recipe.loading import settings
from ds_train.recipe.schema import Recipe
from ds_train.redaction import redacted

# Changing these would make the weights, or the place in the data, mean something else.
_OF_THE_MODEL, _OF_THE_ORDER = ("family", "model.", "lora."), ("run.seed", "data.shuffle_shards")
_OF_THE_START = ("model.init_", "lora.init_", "lora.allow_random_base")  # for a new run alone
_OF_THE_LENGTH = ("train.steps", "train.epochs")
# With other values of these, the same steps give the same weights. What lies at a path is compared.
_OPERATIONAL = re.compile(
    r"(deepspeed|parallel|checkpoint|log|export|evaluation)\b.*|run\.(?!seed).*"
    r"|data\.(workers|encoder_cache_gib|max_skipped|on_change|sources\.\d+\.(path|root|name))"
    r"|train\.(micro_batch_.*|activation_.*|compile|memory_gib|attention|max_bad_steps"
    r"|detect_anomaly|deterministic)|encoders\.\w+\.path|alignment\.teacher"
)
_NEW_RUN = (
    "To begin a new run, set run.dir to another folder; "
    "model.init_from={} then starts it from these weights."
)


def source_records(sources: Sequence[IndexedSource]) -> list[SourceRecord]:
    return [
        SourceRecord(samples=s.num_samples, fingerprint=s.fingerprint, content=s.content)
        for s in sources
    ]


class Resumption:
    """The differences from a checkpoint. It refuses those that cannot be applied."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        recipe: Recipe,
        sources: Sequence[IndexedSource],
        encoders: Mapping[str, str],
    ) -> None:
        step = checkpoint.manifest.progress.step
        self._recipe, self._step = recipe, step
        stored = self.before = checkpoint.manifest.recipe
        with suppress(ValidationError):  # keys that it predates had their defaults
            self.before = type(recipe).model_validate(stored).model_dump(mode="json")
        found = _differences(self.before, redacted(recipe.model_dump(mode="json")), step + 1)
        self.ignored = [change for change in found if change.key.startswith(_OF_THE_START)]
        self.changes = [change for change in found if change not in self.ignored]

        written = {".".join(path) for path, _ in settings(stored)}
        written |= {change.key for change in found if change.key.startswith("lora")}
        written.discard("lora.dropout")
        fixed = [change for change in self.changes if change.key in written]
        refused = [change for change in fixed if change.key.startswith(_OF_THE_MODEL)]
        if bool(recipe.preference) != ("reference" in checkpoint.manifest.kinds):
            refused += [change for change in found if change.key.startswith("preference")]
        refused = refused or list(_changed_encoders(checkpoint, encoders, self.changes))
        other_data = list(_changed_sources(checkpoint, sources))
        of_data = [change for change in fixed if change.key in _OF_THE_ORDER] + other_data
        self.changes += other_data
        self.restarts_data = bool(of_data)
        if refused:
            raise self._refusal("holds a different run", [*refused, *of_data])
        if of_data and recipe.data.on_change == "refuse":
            restart = "To go on from the start of this data, set data.on_change=restart"
            if recipe.train.steps and recipe.train.steps <= step:
                restart += f" and raise train.steps above {step}"
            raise self._refusal("holds a different run", of_data, f" {restart}.")

    @property
    def changes_training(self) -> bool:
        return any(change.key not in _OF_THE_LENGTH for change in self._substantial())

    def check_that_nothing_is_left_undone(self, owed_sections: Sequence[str]) -> None:
        """For a run that has no steps left. The work of `owed_sections` will still be done."""
        train, step = self._recipe.train, self._step
        undone = [
            change
            for change in (*self._substantial(), *self.ignored)
            if change.key.partition(".")[0] not in owed_sections
            and not (change.key in _OF_THE_LENGTH and train.steps == step)
            and not (change.key.endswith(".init_from") and change.after is None)
        ]
        if undone:
            longer = f"train.steps above {step}" if train.steps else "train.epochs"
            raise self._refusal(
                f"has no steps left after step {step:,}, so these changes would train nothing",
                undone,
                f" To extend this run, raise {longer}.",
            )

    def _substantial(self) -> list[Change]:
        return [change for change in self.changes if not _OPERATIONAL.fullmatch(change.key)]

    def _refusal(self, problem: str, changes: Sequence[Change], way_out: str = "") -> UserError:
        folder, listing = self._recipe.run.dir, "".join(f"  {change}\n" for change in changes)
        return UserError(f"{folder} {problem}:\n{listing}{_NEW_RUN.format(folder)}{way_out}")


def _differences(before: dict[str, Any], now: dict[str, Any], step: int) -> list[Change]:
    old, new = dict(before), dict(now)
    for name in ("data", "validation"):  # so that a change is named by its own key
        lists = [values.get(name, {}).get("sources", ()) for values in (old, new)]
        for values, sources in zip((old, new), lists, strict=True):
            if sources and len(lists[0]) == len(lists[1]):
                values[name] = values[name] | {
                    "sources": {str(n): s for n, s in enumerate(sources)}
                }
    old, new = ({".".join(k): v for k, v in settings(each) if v != {}} for each in (old, new))
    return [
        Change(step=step, key=key, before=old.get(key), after=new.get(key))
        for key in old | new
        if key != "run.dir" and not _is_same(key, old.get(key), new.get(key))
    ]


def _is_same(key: str, before: object, now: object) -> bool:
    if before == now or not (isinstance(before, str) and isinstance(now, str)):
        return before == now
    if key.endswith(".init_from"):  # a run is stored as the checkpoint that it stood for
        run = Path(now).parent if Path(now).name == "best" else Path(now)
        if Path(before).is_relative_to(run.resolve()):
            return True
    return before == str(Path(now).absolute())  # a path is absolute only for as long as it exists


def _changed_sources(checkpoint: Checkpoint, sources: Sequence[IndexedSource]) -> Iterator[Change]:
    step = checkpoint.manifest.progress.step + 1
    pairs = zip_longest(checkpoint.manifest.sources, source_records(sources))
    for number, (was, found) in enumerate(pairs):
        if not (was and found and was.is_same_data(found)):
            before = was and f"{was.samples:,} samples"
            after = found and f"other data, of {found.samples:,} samples"
            yield Change(step=step, key=f"data.sources.{number}", before=before, after=after)


def _changed_encoders(
    checkpoint: Checkpoint, now: Mapping[str, str], changes: Sequence[Change]
) -> Iterator[Change]:
    manifest, before = checkpoint.manifest, checkpoint.manifest.encoders or {}
    names_others = any(change.key.startswith(("encoders.", "alignment.")) for change in changes)
    if manifest.encoders is None and names_others:
        with suppress(UserError):  # those that it names may have moved
            recipe = restore_recipe(manifest.recipe, str(checkpoint.path))
            before = load_family(recipe, checkpoint.files_for(recipe.family)).encoder_identities()
    for key in replaced_models(before, now):
        yield Change(step=manifest.progress.step + 1, key=key, before=before[key], after=now[key])
