"""Where a run begins: at its checkpoint, or at its initial weights. `ds-train check` shares it."""

from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from ds_train.checkpoint.format import Change, Checkpoint, Progress, PublishedBase, checkpoint_path
from ds_train.checkpoint.migrate import DEFAULTS_VERSION
from ds_train.checkpoint.origin import origin_of
from ds_train.checkpoint.pretrained import may_download_weights
from ds_train.checkpoint.revisions import Resolved, resolve
from ds_train.checkpoint.weights import Weights
from ds_train.data.dataset import IndexedSource
from ds_train.data.planner import Planner
from ds_train.distributed.trainable import part_of
from ds_train.distributed.watchdog import Watchdog
from ds_train.errors import UserError
from ds_train.family import Family
from ds_train.recipe.data_schema import DataSection, TrainingSource
from ds_train.recipe.option_schema import LoraSection
from ds_train.recipe.schema import Recipe
from ds_train.redaction import redacted
from ds_train.trainer.start.adapters import initial_adapters
from ds_train.trainer.start.published_base import is_pinned, sampled_digest, with_published_base
from ds_train.trainer.start.resume import Resumption
from ds_train.trainer.start.weights import (
    InitialWeights,
    Shapes,
    initial_weights,
    open_source,
    with_backbones,
)


def resolve_alike(recipe: Recipe, resumed: Checkpoint | None, watchdog: Watchdog) -> Resolved:
    """One rank asks, or a push or a checkpoint at this moment could give the ranks two models."""
    checkpoints, revisions = dict[str, str](), None
    if watchdog.ranks.is_first:
        revisions = resolve(recipe, resumed).revisions
        for name, section in () if resumed else (("model", recipe.model), ("lora", recipe.lora)):
            if section and section.init_from and (run := Checkpoint.find(Path(section.init_from))):
                checkpoints[name] = str(run.path.resolve())
    checkpoints, revisions = watchdog.gather([checkpoints, revisions])[0]
    for name, location in checkpoints.items():
        pinned = getattr(recipe, name).model_copy(update={"init_from": location})
        recipe = recipe.model_copy(update={name: pinned})
    return resolve(recipe, resumed, revisions)


def preview_stem(run: Path, step: int) -> Path:
    return run / "samples" / f"step-{step:08d}"


class StartingPoint:
    """It refuses what it can before the model is built."""

    def __init__(
        self,
        family: Family[Any],
        sources: Sequence[IndexedSource],
        planner: Planner,
        checkpoint: Checkpoint | None,
    ) -> None:
        self._family, self.checkpoint, recipe = family, checkpoint, family.recipe
        self.origin = origin_of(recipe, checkpoint)
        self.encoders = family.encoder_identities()
        self.recipe = redacted(recipe.model_dump(mode="json"))
        """As the run's files state it."""
        self.changes: list[Change] = []
        """Those of every start, this one's too."""
        self.defaults, self.progress = (
            DEFAULTS_VERSION,
            Progress(cursors=planner.start, by_source=[(0, 0)] * len(sources)),
        )
        self.owes_validation = self.owes_preview = False
        self._published_base = checkpoint.manifest.published_base if checkpoint else None
        if checkpoint:
            self._resume(checkpoint, sources, planner)

    def fetch(self) -> None:
        """Downloads what the run starts from, which may take any time."""
        _ = self._whole_checkpoint if self.checkpoint else (self._source, self._backbones)

    def whole_checkpoint(self) -> Checkpoint:
        """With any frozen weights that it has left on the Hub. It is asked for once."""
        checkpoint = self._whole_checkpoint
        del self._whole_checkpoint  # or their files would stay mapped for the whole run
        return checkpoint

    def published_base(self) -> PublishedBase | None:
        """Once the weights have been read."""
        return None if self._family.recipe.checkpoint.keep_base else self._published_base

    def published_tensors(self, shapes: Shapes, frozen: Collection[str]) -> list[str]:
        """The frozen ones that no checkpoint need hold, as a Hub commit has them unchanged."""
        recipe = self._family.recipe
        if not recipe.lora or recipe.checkpoint.keep_base or not is_pinned(self.origin.location):
            return []
        if self.checkpoint:
            return self._published_base.tensors if self._published_base else []
        if parent := Checkpoint.find(Path(str(recipe.model.init_from))):
            left = parent.manifest.published_base
            frozen = set(frozen) & set(left.tensors if left else ())
        source, given = self._source or {}, self._given or {}
        return sorted(n for n in frozen if _has(source, n, shapes) and given.get(n) is source[n])

    def initial_weights(
        self, shapes: Shapes, parameters: Collection[str], frozen: Collection[str]
    ) -> InitialWeights:
        family, source, given = self._family, self._source, self._given
        weights = initial_weights(family, given, shapes, parameters)
        weights = with_backbones(weights, self._backbones)
        if settings := family.recipe.lora:
            untrained = [n for n in frozen if not _has(given, n, shapes)]
            untrained = [name for name in untrained if not name.startswith(tuple(self._backbones))]
            if untrained and not settings.allow_random_base:
                raise self._random_base(untrained)
            self.origin.is_complete &= all(_has(source, name, shapes) for name in frozen)
            plain = weights.weights
            if settings.init_from:
                weights = _with_adapters(weights, family, settings)
            # An adapter file may also change tensors that stay frozen here.
            kept = [name for name in frozen if weights.weights[name] is plain[name]]
            self.origin.is_complete &= len(kept) == len(frozen)
            if (names := self.published_tensors(shapes, kept)) and may_download_weights():
                digest = sampled_digest(plain, names)
                self._published_base = PublishedBase(tensors=names, digest=digest)
        del self._source, self._given, self._backbones  # or their files would stay mapped
        return weights

    def check_shapes(self, shapes: Shapes) -> None:
        assert self.checkpoint
        if (stored := self.checkpoint.manifest.shapes) != shapes:
            name, _ = min(stored.items() ^ shapes.items())
            then, now = (each.get(name, "absent") for each in (stored, shapes))
            raise UserError(
                f"{self.checkpoint.path} is of another model: {name} differs ({then} there, {now} "
                "now). Restore the recipe, or set run.dir to another folder."
            )

    def describe_resuming(self) -> list[str]:
        assert self.checkpoint
        resumption, lines = self._resumption, [f"Resuming from {self.checkpoint.path}"]
        lines += [f"  changed {change}" for change in resumption.changes]
        lines += [f"  not applied, as it is for a new run: {each}" for each in resumption.ignored]
        if resumption.restarts_data:
            lines.append("  the data starts again from its beginning")
        return lines

    @cached_property
    def _source(self) -> Weights | None:
        return open_source(self._family)

    @cached_property
    def _given(self) -> Weights | None:
        return None if self._source is None else self._family.adapted(self._source)

    @cached_property
    def _whole_checkpoint(self) -> Checkpoint:
        assert self.checkpoint
        return with_published_base(self.checkpoint, self._family.recipe.model.init_from)

    @cached_property
    def _backbones(self) -> Any:
        return self._family.backbones() if self._source is None else {}

    def _resume(
        self, checkpoint: Checkpoint, sources: Sequence[IndexedSource], planner: Planner
    ) -> None:
        manifest, recipe = checkpoint.manifest, self._family.recipe
        self._resumption = resumption = Resumption(checkpoint, recipe, sources, self.encoders)
        self.defaults, self.changes = manifest.defaults, list(manifest.changes)
        self.owes_validation = manifest.owes_validation
        self.progress = progress = manifest.progress.model_copy(deep=True)
        if (
            progress.best
            and not checkpoint_path(checkpoint.path.parent, progress.best.step).exists()
        ):
            progress.best = None  # it made way for one that has since been damaged
        if resumption.restarts_data:
            progress.cursors, progress.mandatory_draws = planner.start, 0
            progress.by_source = [(0, 0)] * len(sources)

        if planner.has_steps_left(*progress.place):
            self.changes += resumption.changes
            for change in resumption.ignored:
                section, key = change.key.split(".")
                self.recipe[section][key] = change.before
            if progress.best and resumption.changes_training:
                progress.keep_best(is_comparable=not any(map(_changes_losses, resumption.changes)))
            return
        stem = preview_stem(recipe.run.path, progress.step)
        has_preview = any(stem.parent.glob(f"{stem.name}.*"))
        self.owes_preview = bool(recipe.sample.prompts) and not has_preview
        owed = {"validation": self.owes_validation, "sample": not has_preview}
        sections = [name for name, is_owed in owed.items() if is_owed]
        resumption.check_that_nothing_is_left_undone(sections)
        sections += ["run", "export", "evaluation"]
        self.recipe = resumption.before | {name: self.recipe[name] for name in sections}

    def _random_base(self, untrained: Sequence[str]) -> UserError:
        recipe = self._family.recipe
        parts = sorted({part_of(self._family, name, recipe.lora) for name in untrained})
        fix = "Name trained weights in model.init_from"
        if recipe.lora and (recipe.model.init_from or self._backbones):
            whole = ", ".join([*recipe.lora.full_parts, *parts])
            fix = f"Train them with 'lora.full_parts=[{whole}]' and a learning rate above 0"
        return UserError(
            f"lora: {len(untrained):,} frozen tensor(s), such as {min(untrained)}, would keep "
            f"their random initial values. {fix}, or for a test set lora.allow_random_base=true."
        )


def _with_adapters(
    initial: InitialWeights, family: Family[Any], settings: LoraSection
) -> InitialWeights:
    adapters = initial_adapters(family, initial.weights)
    ranks = " and ".join(map(str, sorted(set(adapters.ranks.values()))))
    note = f"Loading {len(adapters.ranks)} adapters of rank {ranks} from {settings.init_from}"
    parameters = adapters.as_parameters(initial.weights, settings)
    return InitialWeights({**initial.weights, **parameters}, [*initial.notes, note])


def _has(weights: Weights | None, name: str, shapes: Shapes) -> bool:
    return weights is not None and name in weights and weights[name].shape == shapes[name]


def _changes_losses(change: Change) -> bool:
    """A family's own keys of `data`, such as its resolutions, decide what a validation loss is.
    So do its own keys of a source."""
    section, key, *rest = *change.key.split("."), ""
    if key == "sources" and len(rest) > 2:
        return rest[1] not in TrainingSource.model_fields
    return section == "data" and key not in DataSection.model_fields
