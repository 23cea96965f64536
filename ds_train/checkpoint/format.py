"""The checkpoint format: safetensors slices and a JSON manifest. See docs/reference/formats.md."""

import re
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ValidationError
from torch import Tensor

from ds_train.checkpoint.lora import AdapterSet
from ds_train.checkpoint.migrate import first_counts_by_source, with_newer_keys
from ds_train.checkpoint.weights import Chunk, LazyTensor, Weights, map_tensor
from ds_train.errors import UserError
from ds_train.recipe.option_schema import LoraSection
from ds_train.redaction import redacted

CHECKPOINT_VERSION = 4
MANIFEST = "manifest.json"
MODEL_FILES = "model"
Kind = Literal["weights", "ema", "exp_avg", "exp_avg_sq", "reference"]
FileKind = Kind | Literal["base"]


class Damaged(UserError):
    pass


class Slice(NamedTuple):
    values: Tensor
    start: int
    """Of `values`, in the flattened tensor."""


class Best(BaseModel):
    """The best validation result so far."""

    step: int
    value: float
    basis: str
    """What was measured, with which weights, on which data."""
    is_extra: bool
    """Whether its checkpoint was written for that alone, and can go once it is beaten."""


class Progress(BaseModel):
    """How far a run has come. All ranks hold the same."""

    step: int = 0
    updates: int = 0
    """Steps that changed the weights. The schedule counts these."""
    samples: int = 0
    tokens: int = 0
    skipped: int = 0
    cursors: tuple[int, ...]
    mandatory_draws: int = 0
    by_source: list[tuple[int, int]] = []
    """The samples and the tokens of each."""
    best: Best | None = None
    earlier_bests: list[int] = []
    """Steps that were the best when a setting changed. Their checkpoints are never removed."""
    timed: list[int] = []
    """The latest steps that were saved for `checkpoint.every_minutes` alone."""

    def keep_best(self, is_comparable: bool) -> None:
        """For good. It stays the one to beat if later results can be compared with it."""
        if self.best and self.best.step not in self.earlier_bests:
            self.earlier_bests = [*self.earlier_bests, self.best.step]
        self.best = self.best if is_comparable else None

    @property
    def place(self) -> tuple[tuple[int, ...], int, int]:
        """In the data, as the planner takes it."""
        return self.cursors, self.step, self.mandatory_draws


class SourceRecord(BaseModel):
    samples: int
    fingerprint: str
    content: str = ""

    def is_same_data(self, other: "SourceRecord") -> bool:
        """Also by the samples' bytes, where both know them."""
        if self.content and other.content and self.content != other.content:
            return False
        return self.samples == other.samples and self.fingerprint == other.fingerprint


class Origin(BaseModel):
    """The weights that a run began with. For adapters, those under all runs that trained them."""

    location: str | None
    """A checkpoint's own folder, or a published model. None for backbones or random weights."""
    ema: bool
    published: str | None
    """The published model that they are, or descend from."""
    is_complete: bool = True
    """Whether they had every frozen tensor of a LoRA run."""


class PublishedBase(BaseModel):
    """Frozen tensors that a checkpoint does without, as its origin holds them under a commit."""

    tensors: list[str]
    digest: str
    """Of their first values."""


class Change(BaseModel):
    """Of a setting, or of the data, when a run resumed."""

    step: int
    """The first that ran with it."""
    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        before, after = ("unset" if each is None else each for each in (self.before, self.after))
        return f"{self.key}: {before} -> {after}"


class _Versioned(BaseModel):
    version: int = 1
    """Only a checkpoint with `base` tensors needs the second, one with a `published_base` the
    third, and one with a `reference` the fourth."""


class Manifest(_Versioned):
    progress: Progress
    recipe: dict[str, Any]
    defaults: int = 1
    """The version of the defaults with which the run began."""
    revisions: dict[str, str | None] = {}
    """The commit that each Hub name, as the user wrote it, stood for when the run first used it."""
    origin: Origin | None = None
    encoders: dict[str, str] | None = None
    """By recipe key, what each frozen encoder is known by."""
    changes: list[Change] = []
    owes_validation: bool = False
    """Whether an error ended the run before this step's validation."""
    sources: list[SourceRecord]
    adam_steps: dict[str, int]
    loss_scaler: dict[str, float]
    shapes: dict[str, tuple[int, ...]]
    trained: list[str]
    """The tensors that have optimizer state, and an EMA and a reference if `kinds` lists them."""
    kinds: list[Kind]
    base: list[str] = []
    """Frozen tensors that lie in files of their own, which a run's checkpoints share."""
    published_base: PublishedBase | None = None
    slices: dict[str, list[tuple[int, int, int]]] = {}
    """For each tensor: the rank, start and length of its slices, in order."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest
    published_weights: Weights | None = None
    """Those that hold its `published_base`. Only the family can open them."""

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        try:
            text = (path / MANIFEST).read_bytes()
            if (version := _Versioned.model_validate_json(text).version) > CHECKPOINT_VERSION:
                raise UserError(f"{path} has checkpoint format {version}. Upgrade ds_train.")
            manifest = Manifest.model_validate_json(text)
            manifest.recipe = redacted(with_newer_keys(manifest.recipe))
            progress = manifest.progress
            progress.by_source = progress.by_source or first_counts_by_source(
                (progress.samples, progress.tokens), len(manifest.sources)
            )
            return cls(path, manifest)
        except (FileNotFoundError, ValidationError):
            raise Damaged(f"{path / MANIFEST} is missing or damaged.") from None

    @classmethod
    def find(cls, path: Path) -> "Checkpoint | None":
        """A checkpoint's own folder, or the latest of a run folder or of its `checkpoints/`."""
        if (path / MANIFEST).is_file():
            return cls.open(path)
        folders = oldest_first(path / "checkpoints") or oldest_first(path)
        return cls.open(folders[-1]) if folders else None

    @property
    def has_ema(self) -> bool:
        return "ema" in self.manifest.kinds

    @property
    def lora(self) -> LoraSection | None:
        settings = self.manifest.recipe.get("lora")
        return None if settings is None else LoraSection.model_validate(settings)

    def files_for(self, *families: str) -> Path | None:
        """What the family saved beside the weights, unless another family wrote the checkpoint."""
        folder = self.path / MODEL_FILES
        return folder if self.manifest.recipe["family"] in families and folder.is_dir() else None

    def read(self, kind: Kind) -> dict[str, LazyTensor]:
        """Only trained tensors have optimizer state, an EMA and a reference."""
        if kind not in self.manifest.kinds:
            return {}
        names = self.manifest.shapes if kind == "weights" else self.manifest.trained
        base = set(self.manifest.base)
        tensors = {name: self._tensor("base" if name in base else kind, name) for name in names}
        left = self.manifest.published_base
        for name in left.tensors if left and kind == "weights" else ():
            unopened = LazyTensor.of(tensors[name].shape, self._refuse_unopened)
            tensors[name] = self.published_weights[name] if self.published_weights else unopened
        return tensors

    def model_weights(self, ema: bool) -> dict[str, LazyTensor]:
        """A whole model: frozen tensors are their own average."""
        return self.read("weights") | (self.read("ema") if ema else {})

    def merged_weights(self, ema: bool, strength: float = 1.0) -> dict[str, LazyTensor]:
        """The same, for a model without adapters."""
        weights = self.model_weights(ema)
        if self.lora is None:
            return weights
        return AdapterSet.of_run(weights, self.lora).scaled(strength, weights).merged_into(weights)

    def _refuse_unopened(self) -> Tensor:
        raise RuntimeError(f"the published base of {self.path} has not been opened")

    def _tensor(self, kind: FileKind, name: str) -> LazyTensor:
        chunks = [
            Chunk(length, partial(map_tensor, self.path / file_name(kind, rank), name))
            for rank, _, length in self.manifest.slices.get(name, [])
        ]
        return LazyTensor(self.manifest.shapes[name], chunks)


def remove_partial_checkpoints(folder: Path) -> None:
    for scratch in folder.glob(".step-*.partial"):
        shutil.rmtree(scratch)


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08d}"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def oldest_first(folder: Path) -> list[Path]:
    paths = [path for path in folder.glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name)]
    return sorted(paths, key=step_of)


def hidden(checkpoint: Path) -> Path:
    return checkpoint.with_name(f".{checkpoint.name}.partial")


def file_name(kind: FileKind, rank: int) -> str:
    return f"{kind}-{rank:05d}.safetensors"
