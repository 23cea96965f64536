"""Exports a LoRA run's adapters, and names the exact weights that they were trained on."""

import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ds_train.checkpoint.adapters.files import TRIGGER_KEY
from ds_train.checkpoint.adapters.writing import LayoutAdapters
from ds_train.checkpoint.export.exporter import Exporter
from ds_train.checkpoint.export.folder import ExportFolder
from ds_train.checkpoint.format import Checkpoint, Origin
from ds_train.checkpoint.lora import AdapterSet, without_adapters
from ds_train.checkpoint.weights import LazyTensor, Weights
from ds_train.commands.trained import Trained
from ds_train.errors import UserError
from ds_train.recipe.names import HubName
from ds_train.recipe.option_schema import COMFYUI
from ds_train.trainer.start.adapters import recipe_triggers
from ds_train.trainer.start.damage import check_weights
from ds_train.trainer.start.published_base import holds_published_base, with_published_base

_BASE = "base"
MERGE = "Export without the adapter option, which merges them."


class _Found(NamedTuple):
    adapters: AdapterSet
    weights: Weights
    """Those that they change."""
    base: str
    """Where others find those."""


def write_adapters(exporter: Exporter[Any], trained: Trained, ema: bool, out: ExportFolder) -> None:
    if trained.lora.location:
        adapters, weights, base = _given(exporter, trained, ema)
    else:
        adapters, weights, base = _of_the_run(exporter, trained, ema, out)
    out = out.with_metadata({"base_model": base})
    if exporter.format == COMFYUI:
        out = with_title(out, trained, base, adapters.trigger)
    key_map = exporter.key_map()
    in_layout = LayoutAdapters(
        key_map.adapters({layer: adapters.read(layer) for layer in adapters.ranks}),
        key_map.weights(adapters.whole),
        key_map.weights(without_adapters(weights)),
    )
    exporter.write_adapters(in_layout, base, out)


def with_title(out: ExportFolder, trained: Trained, base: str | None, trigger: str) -> ExportFolder:
    """For a file that travels alone. `trigger` is that of an adapter which has been given."""
    trigger = trigger or recipe_triggers(trained.recipe.model_dump())
    if trigger:
        out.notes.append(f"Its trigger is: {trigger}")
    described = {"base_model": base, TRIGGER_KEY: trigger}
    described["modelspec.title"] = Path(out.location).name.removesuffix(".safetensors")
    return out.with_metadata({key: text for key, text in described.items() if text})


def _given(exporter: Exporter[Any], trained: Trained, ema: bool) -> _Found:
    weights = trained.base_weights(ema, exporter.published_weights)
    adapters = trained.given_adapters(weights)
    if adapters.whole and not (exporter.parts_in_adapters or exporter.format == COMFYUI):
        raise UserError(
            f"{exporter.format}'s adapters cannot hold {min(adapters.whole)} whole. {MERGE}"
        )
    base = trained.path.resolve() if trained.checkpoint else trained.origin.location
    return _Found(adapters, weights, str(base))


def _of_the_run(exporter: Exporter[Any], trained: Trained, ema: bool, out: ExportFolder) -> _Found:
    source = trained.checkpoint
    settings = source.lora if source else None
    assert source and settings
    if settings.dora:  # its lengths are those of the frozen rows, and more
        check_weights(source)
        source = trained.with_base(source)
    weights = source.model_weights(ema)
    adapters = AdapterSet.of_run(weights, settings, source.manifest.trained)
    differing = _differing(exporter, source, trained.origin) if trained.has_sound_base else None
    is_in_place = differing == {}
    # Norms and biases, as ComfyUI's own adapters change them. Its files hold those too.
    if (
        differing
        and exporter.format == COMFYUI
        and all(len(t.shape) == 1 for t in differing.values())
    ):
        adapters = replace(adapters, whole={name: weights[name] for name in differing})
        weights, is_in_place = weights | differing, True
    base = _name_the_base(exporter, trained, is_in_place, ema, out)
    return _Found(adapters.scaled(trained.lora.strength, weights), weights, base)


def _name_the_base(
    exporter: Exporter[Any], trained: Trained, is_in_place: bool, ema: bool, out: ExportFolder
) -> str:
    """If no other place holds it, it is exported too."""
    origin, source = trained.origin, trained.checkpoint
    assert source
    if not trained.has_sound_base:
        out.notes.append(
            f"They were trained on {_described(origin)}, which has since changed or gone. The "
            "checkpoint's own copy is damaged."
        )
    elif is_in_place:
        out.notes.append(f"Load them onto {_how_to_get(origin, exporter.format)}")
    elif out.is_one_file:
        out.notes.append(
            f"They were trained on weights that {origin.location} does not hold. Export to a "
            "folder, to get those too."
        )
    else:
        base = f"{out.location}/{_BASE}"
        (out.path / _BASE).mkdir()
        plain = without_adapters(trained.with_base(source).model_weights(ema))
        exporter.write_model(plain, replace(out, path=out.path / _BASE, location=base))
        out.notes.append(
            f"Load them onto {base}. It holds the weights that they were trained on, which "
            f"{origin.location} does not. If that has only moved, add model.init_from=ITS_PLACE."
        )
        return base
    return str(origin.location)


def _differing(
    exporter: Exporter[Any], source: Checkpoint, origin: Origin
) -> dict[str, LazyTensor] | None:
    """The origin's tensors that are not the frozen ones. None if it is gone, or another model."""
    location = str(origin.location)
    if origin.is_complete and HubName.of(location):
        return {}  # a commit cannot change
    with suppress(UserError):
        if found := Checkpoint.find(Path(location)):
            there = with_published_base(found).merged_weights(origin.ema)
        else:
            there = dict(exporter.published_weights(location, origin.ema))
        frozen, names = source.read("weights"), source.manifest.base
        fits = all(name in there and there[name].shape == frozen[name].shape for name in names)
        if fits and holds_published_base(there, source):
            return {name: there[name] for name in names if not _is_equal(there[name], frozen[name])}
    return None


def _is_equal(given: LazyTensor, frozen: LazyTensor) -> bool:
    """A run rounds frozen weights to the precision in which it computes."""
    if not frozen.chunks:
        return True
    dtype = frozen.chunks[0].load().dtype
    return given.read().to(dtype).equal(frozen.read().to(dtype))


def _described(origin: Origin) -> str:
    return f"the EMA of {origin.location}" if origin.ema else str(origin.location)


def _how_to_get(origin: Origin, format: str) -> str:
    if not Checkpoint.find(Path(location := str(origin.location))):
        return f"{_described(origin)}."
    flags = f"--format {format} {'--ema' if origin.ema else '--raw'}"
    return f"the model that this writes: ds-train export {shlex.quote(location)} BASE {flags}"
