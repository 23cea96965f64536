"""Exports a run or converts a published model, from the command line or at the end of a run."""

import hashlib
import json
import logging
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ds_train.checkpoint.average import choose_checkpoints, mean_weights
from ds_train.checkpoint.export.exporter import Exporter
from ds_train.checkpoint.export.folder import ExportFolder
from ds_train.checkpoint.format import MANIFEST, Checkpoint, Origin
from ds_train.checkpoint.integrity import recorded_checksums
from ds_train.checkpoint.origin import origin_of
from ds_train.checkpoint.pretrained import read_json
from ds_train.checkpoint.weights import Weights
from ds_train.commands.export import hub
from ds_train.commands.export.adapters import write_adapters
from ds_train.commands.trained import Trained
from ds_train.errors import UserError
from ds_train.families import exporter_type, load_family
from ds_train.family import Family
from ds_train.files import replacing, unused_path
from ds_train.output import new_folder
from ds_train.recipe.option_schema import ExportSection
from ds_train.recipe.schema import Recipe

logger = logging.getLogger(__name__)
_MADE_FROM = ".exports.json"  # in the run folder


def export(
    run: Path,
    out: Path,
    settings: ExportSection,
    overrides: Sequence[str] = (),
    average: str | None = None,
) -> None:
    _write(run, out, settings, overrides, average)
    if settings.push:
        logger.info(hub.push(out, settings.push, settings.public))


def check_export(family: Family[Any], resumed: Checkpoint | None) -> None:
    """Before a run that ends with an export, so that none fails after days."""
    if settings := family.recipe.export:
        with tempfile.TemporaryDirectory() as files:
            family.save_files(Path(files))
            origin = origin_of(family.recipe, resumed)
            _checked_exporter(family.recipe, origin, settings, Path(files))


def export_finished_run(recipe: Recipe, checkpoint: Checkpoint) -> None:
    """An earlier export serves only if it was made from the same weights, in the same way."""
    settings, record = recipe.export, recipe.run.path / _MADE_FROM
    assert settings
    options = {"ema": settings.ema, "adapter": settings.adapter}
    options[settings.dtype] = settings.dtype != "fp32"
    words = [checkpoint.path.name, settings.format, *filter(options.get, options)]
    out = recipe.run.path / "exports" / "-".join(words)
    facts = [(checkpoint.path / MANIFEST).read_text("utf-8"), recorded_checksums(checkpoint)]
    facts.append(settings.model_dump_json(exclude={"public", "checkpoint"}))
    digest = hashlib.sha256(json.dumps(facts).encode()).hexdigest()
    made_from = read_json(record) if record.exists() else {}
    if out.exists() and made_from.get(out.name) == digest:
        logger.info(f"The export is in {out} already.")
    else:
        if out.exists():
            aside = out.rename(unused_path(out.parent, "superseded-", f"-{out.name}"))
            logger.info(f"The export that {out} held is now in {aside}.")
        with replacing(record) as scratch:  # first, as an export appears only when it is complete
            scratch.write_text(json.dumps(made_from | {out.name: digest}))
        _write(checkpoint.path, out, settings, _encoders_of(recipe))
    if settings.push:  # which may have failed before
        logger.info(hub.push(out, settings.push, settings.public))


def _encoders_of(recipe: Recipe) -> list[str]:
    """As an override, since they may have moved since the checkpoint was written."""
    encoders = recipe.model_dump(mode="json").get("encoders")
    return [f"encoders={json.dumps(encoders, ensure_ascii=False)}"] if encoders else []


def _write(
    run: Path,
    out: Path,
    settings: ExportSection,
    overrides: Sequence[str],
    average: str | None = None,
) -> None:
    if average is not None and settings.adapter:
        raise UserError("--average: the mean of adapters is no adapter. Leave out --adapter.")
    trained = Trained.open(run, overrides, bool(settings.ema), needs_base=not settings.adapter)
    if average is not None:
        trained = trained.averaging(choose_checkpoints(run, average, trained.recipe.validation))
    recipe, checkpoint, ema = trained.recipe, trained.checkpoint, trained.uses_ema(settings.ema)
    origin, is_published = trained.origin, checkpoint is None
    exporter = _checked_exporter(recipe, origin, settings, trained.files, is_published)
    ema = ema and (exporter.publishes_ema or not is_published)
    if not settings.adapter:
        trained.check_encoders(overrides, exporter.family)
    with new_folder(out) as scratch:
        folder = ExportFolder(scratch, settings.push or str(out.resolve()), settings.dtype)
        if checkpoint and settings.adapter:
            write_adapters(exporter, checkpoint, origin, ema, trained.has_sound_base, folder)
        else:
            _write_model(exporter, trained, ema, folder)
        for file in scratch.rglob("*.safetensors"):
            file.chmod(scratch.stat().st_mode & 0o666)  # libraries leave theirs private
        size = sum(file.stat().st_size for file in scratch.rglob("*") if file.is_file())
    what = "adapters" if settings.adapter else "weights"
    if ema or checkpoint:  # a release may hold its EMA alone, so its weights are not known as raw
        what = f"{'EMA' if ema else 'raw'} {what}"
    if recipe.lora and not settings.adapter:
        what += ", adapters merged,"
    logger.info(
        f"Exported the {what} of {trained.name} to {out} ({settings.format}, {size / 1e6:,.1f} MB)"
    )
    for note in folder.notes:
        logger.info(f"  {note}")


def _checked_exporter(
    recipe: Recipe,
    origin: Origin,
    settings: ExportSection,
    files: Path | None,
    is_published: bool = False,
) -> Exporter[Any]:
    base = origin.published
    family = partial(load_family, recipe, files, is_training=False)
    kind = exporter_type(recipe.family)
    exporter = kind(recipe, settings.format, family, files, base, is_published)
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
        if origin.location is None:
            raise UserError(f"without model.init_from, no model exists for the adapters. {merge}")
        if unfit := sorted(set(recipe.lora.full_parts) - set(exporter.parts_in_adapters)):
            raise UserError(f"adapter files cannot hold lora.full_parts' '{unfit[0]}'. {merge}")
    if settings.push:
        hub.check_repository(settings.push, settings.public)
    exporter.check()
    return exporter


def _write_model(exporter: Exporter[Any], trained: Trained, ema: bool, out: ExportFolder) -> None:
    def read(ema: bool) -> Weights:
        if trained.averaged:
            return mean_weights([each.merged_weights(ema) for each in trained.averaged])
        if trained.checkpoint:
            return trained.checkpoint.merged_weights(ema)
        return exporter.published_weights(str(trained.recipe.model.init_from), ema)

    if trained.has_ema and not ema:
        exporter = replace(exporter, ema=read(True))
    exporter.write_model(read(ema), out)
