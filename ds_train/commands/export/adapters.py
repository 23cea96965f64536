"""Exports a LoRA run's adapters, and names the exact weights that they were trained on."""

import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ds_train.checkpoint import lora
from ds_train.checkpoint.export.exporter import Exporter
from ds_train.checkpoint.export.folder import ExportFolder
from ds_train.checkpoint.format import Checkpoint, Origin
from ds_train.checkpoint.weights import LazyTensor
from ds_train.errors import UserError
from ds_train.recipe.names import HubName

_BASE = "base"


def write_adapters(
    exporter: Exporter[Any],
    source: Checkpoint,
    origin: Origin,
    ema: bool,
    has_sound_base: bool,
    out: ExportFolder,
) -> None:
    weights, settings, key_map = source.model_weights(ema), source.lora, exporter.key_map()
    assert settings
    layers = lora.adapted_layers(weights)
    adapters = {layer: lora.read_adapter(weights, layer, settings) for layer in layers}
    whole = {name: weights[name] for name in source.manifest.trained if not lora.is_adapter(name)}
    base = str(origin.location)
    if not has_sound_base:
        out.notes.append(
            f"They were trained on {_described(origin)}, which has since changed or gone. The "
            "checkpoint's own copy is damaged."
        )
    elif _still_holds_the_base(exporter, source, origin):
        out.notes.append(f"Load them onto {_how_to_get(origin, exporter.format)}")
    else:
        base = f"{out.location}/{_BASE}"
        (out.path / _BASE).mkdir()
        plain = {name: tensor for name, tensor in weights.items() if not lora.is_adapter(name)}
        exporter.write_model(plain, replace(out, path=out.path / _BASE, location=base))
        out.notes.append(
            f"Load them onto {base}. It holds the weights that they were trained on, which "
            f"{origin.location} does not. If that has only moved, add model.init_from=ITS_PLACE."
        )
    out = replace(out, metadata={"base_model": base})
    exporter.write_adapters(key_map.adapters(adapters), key_map.weights(whole), base, out)


def _still_holds_the_base(exporter: Exporter[Any], source: Checkpoint, origin: Origin) -> bool:
    location = str(origin.location)
    if origin.is_complete and HubName.of(location):
        return True  # a commit cannot change
    with suppress(UserError):
        if found := Checkpoint.find(Path(location)):
            there = found.merged_weights(origin.ema)
        else:
            there = dict(exporter.published_weights(location, origin.ema))
        frozen = source.read("weights")
        return all(n in there and _is_equal(there[n], frozen[n]) for n in source.manifest.base)
    return False


def _is_equal(given: LazyTensor, frozen: LazyTensor) -> bool:
    """A run rounds frozen weights to the precision in which it computes."""
    if given.shape != frozen.shape or not frozen.chunks:
        return given.shape == frozen.shape
    dtype = frozen.chunks[0].load().dtype
    return given.read().to(dtype).equal(frozen.read().to(dtype))


def _described(origin: Origin) -> str:
    return f"the EMA of {origin.location}" if origin.ema else str(origin.location)


def _how_to_get(origin: Origin, format: str) -> str:
    if not Checkpoint.find(Path(location := str(origin.location))):
        return f"{_described(origin)}."
    flags = f"--format {format} {'--ema' if origin.ema else '--raw'}"
    return f"the model that this writes: ds-train export {shlex.quote(location)} BASE {flags}"
