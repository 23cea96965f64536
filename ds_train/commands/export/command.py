"""Exports a run or converts a published model, from the command line or at the end of a run."""

import hashlib
import json
import logging
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ds_train.checkpoint.average import choose_checkpoints
from ds_train.checkpoint.export.exporter import Exporter
from ds_train.checkpoint.export.folder import ExportFolder
from ds_train.checkpoint.format import MANIFEST, Checkpoint, Origin
from ds_train.checkpoint.integrity import recorded_checksums
from ds_train.checkpoint.origin import origin_of
from ds_train.checkpoint.pretrained import read_json
from ds_train.commands.export import hub
from ds_train.commands.export.adapters import MERGE, with_title, write_adapters
from ds_train.commands.trained import LoraChoice, Trained
from ds_train.errors import UserError
from ds_train.families import load_exporter
from ds_train.family import Family
from ds_train.files import replacing, unused_path
from ds_train.output import new_file, new_folder
from ds_train.recipe.option_schema import COMFYUI, ExportSection
from ds_train.recipe.schema import Recipe

logger = logging.getLogger(__name__)
_MADE_FROM = ".exports.json"  # in the run folder


def export(
    run: Path,
    out: Path,
    settings: ExportSection,
    overrides: Sequence[str] = (),
    average: str | None = None,
    lora: LoraChoice | None = None,
) -> None:
    _write(run, out, settings, overrides, average, lora)
    if settings.push:
        logger.info(hub.push(out, settings.push, settings.public))


def check_export(family: Family[Any], resumed: Checkpoint | None) -> None:
    """Before a run that ends with an export, so that none fails after days."""
    if settings := family.recipe.export:
        with tempfile.TemporaryDirectory() as files:
            family.save_files(Path(files))
            recipe, origin = family.recipe, origin_of(family.recipe, resumed)
            exporter = load_exporter(recipe, Path(files), origin.published, settings.format)
            _check(exporter, settings, origin, has_given_adapters=False)


def export_finished_run(recipe: Recipe, checkpoint: Checkpoint) -> None:
    """An earlier export serves only if it was made from the same weights, in the same way."""
    settings, record = recipe.export, recipe.run.path / _MADE_FROM
    assert settings
    options = {"ema": settings.ema, "adapter": settings.adapter}
    options[settings.dtype] = settings.dtype != "fp32"
    words = [checkpoint.path.name, settings.format, *filter(options.get, options)]
    out = recipe.run.path / "exports" / "-".join(words)
    if settings.format == COMFYUI:  # its name is all that ComfyUI shows of it
        out = out.with_name(f"{recipe.run.path.resolve().name}-{checkpoint.path.name}.safetensors")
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
    lora: LoraChoice | None = None,
) -> None:
    if average is not None and settings.adapter:
        raise UserError("--average: the mean of adapters is no adapter. Leave out --adapter.")
    lora = lora or LoraChoice()
    needs_base = not settings.adapter or bool(lora.location)
    trained = Trained.open(run, overrides, bool(settings.ema), needs_base).with_lora(lora)
    if average is not None:
        trained = trained.averaging(choose_checkpoints(run, average, trained.recipe.validation))
    exporter, ema = trained.exporter(settings.format), trained.uses_ema(settings.ema)
    if is_file := _is_file(out):
        exporter = _for_one_file(exporter, settings)
    _check(exporter, settings, trained.origin, has_given_adapters=bool(lora.location))
    ema = ema and (exporter.publishes_ema or not exporter.is_published)
    if not settings.adapter and exporter.format != COMFYUI:  # those hold no encoders
        trained.check_encoders(overrides, exporter.family)
    with (new_file if is_file else new_folder)(out) as scratch:
        location = settings.push or str(out.resolve())
        folder = ExportFolder(scratch, location, settings.dtype, is_one_file=is_file)
        (write_adapters if settings.adapter else _write_model)(exporter, trained, ema, folder)
        for file in scratch.rglob("*.safetensors"):
            file.chmod(scratch.stat().st_mode & 0o666)  # libraries leave theirs private
        size = sum(file.stat().st_size for file in scratch.rglob("*") if file.is_file())
    what = _described(trained, settings.adapter, ema)
    logger.info(f"Exported {what} to {out} ({exporter.format}, {size / 1e6:,.1f} MB)")
    for note in folder.notes:
        logger.info(f"  {note}")


def _is_file(out: Path) -> bool:
    return out.suffix.lower() == ".safetensors"


def _for_one_file(exporter: Exporter[Any], settings: ExportSection) -> Exporter[Any]:
    if "format" not in settings.model_fields_set and COMFYUI in exporter.formats:
        return replace(exporter, format="comfyui")
    if not (settings.adapter or exporter.format == COMFYUI):
        other = ", or use --format comfyui" if COMFYUI in exporter.formats else ""
        raise UserError(
            f"a whole model in the {exporter.format} format is several files. Name a folder{other}."
        )
    return exporter


def _check(
    exporter: Exporter[Any], settings: ExportSection, origin: Origin, has_given_adapters: bool
) -> None:
    recipe = exporter.recipe
    if exporter.format not in exporter.formats:
        raise UserError(
            f"{recipe.family} has no {exporter.format} format. "
            f"Choose from: {', '.join(exporter.formats)}."
        )
    if exporter.is_published and settings.ema and not exporter.publishes_ema:
        raise UserError(f"--ema: {exporter.base} has no EMA. Leave the flag out.")
    if settings.adapter and not has_given_adapters:
        if recipe.lora is None:
            raise UserError("--adapter: these weights were not trained with LoRA. Leave it out.")
        if origin.location is None:
            raise UserError(f"without model.init_from, no model exists for the adapters. {MERGE}")
        if unfit := sorted(set(recipe.lora.full_parts) - set(exporter.parts_in_adapters)):
            raise UserError(f"adapter files cannot hold lora.full_parts' '{unfit[0]}'. {MERGE}")
    if settings.push:
        hub.check_repository(settings.push, settings.public)
    exporter.check()


def _write_model(exporter: Exporter[Any], trained: Trained, ema: bool, out: ExportFolder) -> None:
    weights, trigger = trained.merged(ema, exporter.published_weights)
    if exporter.format == COMFYUI:
        out = with_title(out, trained, trained.origin.published, trigger)
    elif trained.has_ema and not ema:
        exporter = replace(exporter, ema=trained.merged(True, exporter.published_weights).weights)
    exporter.write_model(weights, out)


def _described(trained: Trained, is_adapter: bool, ema: bool) -> str:
    location, strength = trained.lora
    at_strength = f" at strength {strength:g}" if strength != 1 else ""
    if location and is_adapter:
        return f"the adapters of {location}{at_strength}"
    what = "adapters" if is_adapter else "weights"
    if ema or trained.checkpoint:  # a release may hold its EMA alone, so it is not known as raw
        what = f"{'EMA' if ema else 'raw'} {what}"
    if is_adapter:
        what += at_strength
    elif location or trained.recipe.lora:
        what += f", {location or 'adapters'} merged{at_strength},"
    return f"the {what} of {trained.name}"
