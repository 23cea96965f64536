"""Exports a run or converts a published model, from the command line or at the end of a run."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ds_train.checkpoint import lora
from ds_train.checkpoint.format import Checkpoint, checkpoint_path
from ds_train.checkpoint.weights import Weights
from ds_train.commands.trained import Trained
from ds_train.data.shard_writer import new_folder
from ds_train.errors import UserError
from ds_train.export import hub
from ds_train.export.description import DESCRIPTION
from ds_train.export.exporter import Exporter
from ds_train.export.folder import Folder
from ds_train.families import exporter_type
from ds_train.family import Family
from ds_train.recipe.option_schema import ExportSection
from ds_train.recipe.schema import Recipe

Say = Callable[[str], None]


def export(
    run: Path, out: Path, settings: ExportSection, overrides: Sequence[str] = (), say: Say = print
) -> None:
    trained = Trained.open(run, overrides, settings.ema)
    recipe, checkpoint = trained.recipe, trained.checkpoint
    exporter = _checked_exporter(recipe, settings, trained.files, is_published=checkpoint is None)
    with new_folder(out) as scratch:
        folder = Folder(scratch, settings.push or str(out.resolve()), settings.dtype)
        if checkpoint and settings.adapter:
            _write_adapters(exporter, checkpoint, settings.ema, folder)
        else:
            _write_model(exporter, trained, settings.ema, folder)
        for file in scratch.rglob("*.safetensors"):
            file.chmod(scratch.stat().st_mode & 0o666)  # libraries leave theirs private
    size = sum(file.stat().st_size for file in out.rglob("*") if file.is_file())
    # A release may hold its EMA alone, so only a checkpoint's weights are known to be raw.
    what = "EMA " if settings.ema else "raw " * bool(checkpoint)
    what += "adapters" if settings.adapter else "weights"
    what += ", adapters merged," * bool(recipe.lora and not settings.adapter)
    say(f"Exported the {what} of {trained.path} to {out} ({settings.format}, {size / 1e6:,.1f} MB)")
    if trained.has_ema and checkpoint and not settings.ema:
        folder.notes.append("The run also has an EMA, which its previews show: see --ema.")
    for note in folder.notes:
        say(f"  {note}")
    if settings.push:
        say(hub.push(out, settings.push, settings.public))


def check_export(family: Family[Any]) -> None:
    """Before a run that ends with an export, so that none fails after days."""
    if settings := family.recipe.export:
        with tempfile.TemporaryDirectory() as files:
            family.save_files(Path(files))
            _checked_exporter(family.recipe, settings, Path(files))


def export_finished_run(recipe: Recipe, say: Say) -> None:
    settings, checkpoint = recipe.export, Checkpoint.find(recipe.run.path)
    assert settings and checkpoint
    if settings.checkpoint == "best" and (best := checkpoint.manifest.progress.best):
        say(f"Step {best.step:,} was the best in validation.")
        checkpoint = Checkpoint.open(checkpoint_path(checkpoint.path.parent, best.step))
    words = [checkpoint.path.name, settings.format, *["ema"] * settings.ema]
    words += ["adapter"] * settings.adapter + [settings.dtype] * (settings.dtype != "fp32")
    out = recipe.run.path / "exports" / "-".join(words)
    if not out.exists():
        export(checkpoint.path, out, settings, say=say)
    elif settings.push:  # which may have failed before
        say(hub.push(out, settings.push, settings.public))


def _checked_exporter(
    recipe: Recipe, settings: ExportSection, files: Path | None, is_published: bool = False
) -> Exporter[Any]:
    base = _published_base(recipe)
    exporter = exporter_type(recipe.family)(recipe, settings.format, files, base, is_published)
    if settings.format not in exporter.formats:
        raise UserError(
            f"{recipe.family} has no {settings.format} format. "
            f"Choose from: {', '.join(exporter.formats)}."
        )
    if is_published and settings.ema and not exporter.publishes_ema:
        raise UserError(f"--ema: {base} has no EMA. Leave the flag out.")
    if settings.adapter:
        if recipe.lora is None:
            raise UserError("--adapter: these weights were not trained with LoRA. Leave it out.")
        merge = "Export without the adapter option, which merges them."
        if _adapters_start(recipe).init_from is None:
            raise UserError(f"without model.init_from, no model exists for the adapters. {merge}")
        if unfit := sorted(set(recipe.lora.full_parts) - set(exporter.parts_in_adapters)):
            raise UserError(f"adapter files cannot hold lora.full_parts' '{unfit[0]}'. {merge}")
    if settings.push:
        hub.check_login()
    exporter.check()
    return exporter


class _Start(NamedTuple):
    init_from: str | None
    init_ema: bool
    checkpoint: Checkpoint | None


def _starts(recipe: Recipe) -> Iterator[_Start]:
    """Followed back through the runs that started from one another."""
    model, seen = recipe.model.model_dump(), set[Path]()
    while (location := model["init_from"]) and (checkpoint := Checkpoint.find(Path(location))):
        if checkpoint.path in seen:
            location = None
            break
        seen.add(checkpoint.path)
        yield _Start(location, model["init_ema"], checkpoint)
        model = checkpoint.manifest.recipe["model"]
    yield _Start(location, model["init_ema"], None)


def _published_base(recipe: Recipe) -> str | None:
    return [*_starts(recipe)][-1].init_from


def _adapters_start(recipe: Recipe) -> _Start:
    """Adapters that went on from an earlier run's belong on the model under those."""
    return next(s for s in _starts(recipe) if not s.checkpoint or s.checkpoint.lora != recipe.lora)


def _write_model(exporter: Exporter[Any], trained: Trained, ema: bool, out: Folder) -> None:
    def read(ema: bool) -> Weights:
        if trained.checkpoint:
            return trained.checkpoint.merged_weights(ema)
        return exporter.published_weights(str(trained.recipe.model.init_from), ema)

    if trained.has_ema and not ema:
        exporter = replace(exporter, ema=read(True))
    exporter.write(read(ema), out)
    if description := exporter.description(out):
        out.json(DESCRIPTION, description.model_dump())


def _write_adapters(exporter: Exporter[Any], source: Checkpoint, ema: bool, out: Folder) -> None:
    weights, settings, layout = source.model_weights(ema), source.lora, exporter.layout()
    assert settings
    layers = lora.adapted_layers(weights)
    adapters = {layer: lora.read_adapter(weights, layer, settings) for layer in layers}
    whole = {name: weights[name] for name in source.manifest.trained if not lora.is_adapter(name)}
    base, is_ema, run = _adapters_start(exporter.recipe)
    exporter.write_adapters(layout.adapters(adapters), layout.weights(whole), str(base), out)
    out.notes.append(f"Load them onto {'an export of ' * bool(run)}{'the EMA of ' * is_ema}{base}.")
    if exporter.recipe.model.allowed_differences():
        out.notes.append(
            "They lack any tensor that the run did not find there and drew anew. If it listed "
            "some as 'not loaded', export it merged."
        )
