"""From an adapter file's names and scales to a model's own."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from ds_train.checkpoint.adapters.files import GAINS_KEY, PEFT_PREFIX, TRIGGER_KEY, AdapterFile
from ds_train.checkpoint.key_map import KeyMap
from ds_train.checkpoint.lora import Adapter, AdapterSet, row_lengths
from ds_train.checkpoint.weights import LazyTensor, Weights
from ds_train.errors import UserError

Parts = dict[str, LazyTensor]  # of one layer's adapter, by the names of the groups below
_PART = re.compile(
    r"(?P<layer>.+)\.(?:(?P<down>lora_A|lora[._]down)|(?P<up>lora_B|lora[._]up)|(?P<alpha>alpha)"
    r"|(?P<lengths>dora_scale|lora_magnitude_vector|magnitude))(?:\.default)?(?:\.weight)?"
)
_DIFFERENCE = re.compile(r"\.diff(_b)?$")  # what ComfyUI adds to a norm's weight, or to a bias
_PREFIX = re.compile(r"(model\.)?diffusion_model\.|transformer\.|lora_(unet|transformer)_|lycoris_")
# With any of these, peft computes something else, or has changed the model under the adapters.
_OTHER_METHODS = ("fan_in_fan_out", "layer_replication", "alora_invocation_tokens", "use_qalora")
_OTHER_STARTS = ("pissa", "olora", "corda", "loftq", "lora_ga")


def read_adapters(
    file: AdapterFile, name: str, key_maps: Sequence[KeyMap], base: Weights, unused: Sequence[str]
) -> AdapterSet:
    """`key_maps` has one for each of the family's layouts, `unused` the patterns of the tensors
    that may be left over, and `name` is for messages."""
    _check_config(file.config, name)
    layers, others = defaultdict[str, Parts](dict), dict[str, LazyTensor]()
    for key, tensor in file.tensors.items():
        if not any(fnmatchcase(key, pattern) for pattern in unused):
            if part := _PART.fullmatch(key):
                layers[part["layer"]][str(part.lastgroup)] = tensor
            elif not _DIFFERENCE.search(key) or tensor.read().any():
                others[key] = tensor

    def unplaced(key_map: KeyMap) -> list[str]:
        names = _Names(key_map, base)
        return [n for n in layers if not names.layer(n)] + [n for n in others if not names.own(n)]

    key_map = min(key_maps, key=lambda each: len(unplaced(each)))
    left = [each for each in unplaced(key_map) if each in others or not _is_idle(layers[each])]
    names, theirs = _Names(key_map, base), dict[str, Adapter]()
    for layer, parts in layers.items():
        if found := names.layer(layer):
            _check_shapes(parts, names.weights[f"{found}.weight"].shape, f"{name}: {layer}")
            theirs[found] = _adapter(found, parts, file.config)
    if left or not theirs:  # after the shapes, which tell better that it is for another model
        raise _no_place(name, left or [*layers], len(layers) + len(others))
    whole = {}
    for key, tensor in others.items():
        if tensor.shape != base[own := str(names.own(key))].shape:
            raise UserError(f"{name}: its {key} has another shape than the model's.")
        whole[own] = _sum(base[own], tensor) if _DIFFERENCE.search(key) else tensor
    ours = key_map.own_adapters(theirs, base, missing_gain=math.nan)

    def read(layer: str) -> Adapter:
        """Until here, `gain` has held the file's row lengths."""
        if (lengths := (adapter := ours[layer]).gain) is None:
            return adapter
        weight = base[f"{layer}.weight"].read()
        if GAINS_KEY in file.metadata:
            return adapter._replace(gain=lengths / row_lengths(weight))
        return adapter.with_row_lengths(lengths, weight)

    ranks = {layer: len(adapter.down) for layer, adapter in ours.items()}
    is_dora = any(adapter.gain is not None for adapter in ours.values())
    return AdapterSet(ranks, read, is_dora, whole, file.metadata.get(TRIGGER_KEY, ""))


class _Names:
    """Finds a file's names in one layout. kohya writes underscores for its dots."""

    def __init__(self, key_map: KeyMap, base: Weights) -> None:
        self.weights = key_map.weights(base)
        self._ours = {name.replace(".", "_"): own for name, own in key_map.own_names(base).items()}
        self._layers = {
            name.removesuffix(".weight").replace(".", "_"): name.removesuffix(".weight")
            for name, tensor in self.weights.items()
            if len(tensor.shape) == 2
        }

    def layer(self, name: str) -> str | None:
        """As the layout calls it."""
        return _first(self._layers, (each.replace(".", "_") for each in _without_prefixes(name)))

    def own(self, name: str) -> str | None:
        """A whole tensor, as the model calls it."""
        name = _DIFFERENCE.sub(lambda end: ".bias" if end[1] else ".weight", name)
        return _first(self._ours, (each.replace(".", "_") for each in _without_prefixes(name)))


def _without_prefixes(name: str) -> list[str]:
    name = name.removeprefix(PEFT_PREFIX).replace("_orig_mod.", "")
    return [name, name[prefix.end() :]] if (prefix := _PREFIX.match(name)) else [name]


def _first(table: Mapping[str, str], keys: Iterable[str]) -> str | None:
    return next((table[key] for key in keys if key in table), None)


def _sum(first: LazyTensor, second: LazyTensor) -> LazyTensor:
    return LazyTensor.of(first.shape, lambda: first.read() + second.read())


def _is_idle(parts: Parts) -> bool:
    """kohya also saves the adapters that it has not trained."""
    return "up" in parts and "lengths" not in parts and not parts["up"].read().any()


def _adapter(layer: str, parts: Parts, config: Mapping[str, Any]) -> Adapter:
    from peft.utils.other import get_pattern_key

    rank = parts["down"].shape[0]
    alphas = config.get("alpha_pattern") or {}
    alpha: float = alphas.get(get_pattern_key([*alphas], layer)) or config.get("lora_alpha") or rank
    if "alpha" in parts:
        alpha = parts["alpha"].read().item() or rank
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    lengths = parts["lengths"].read().flatten() if "lengths" in parts else None
    return Adapter(parts["down"].read(), parts["up"].read() * scale, lengths)


def _check_config(config: Mapping[str, Any], name: str) -> None:
    refused = [key for key in _OTHER_METHODS if config.get(key)]
    if config.get("peft_type", "LORA") != "LORA":
        refused.append("peft_type")
    if str(config.get("init_lora_weights")).lower().startswith(_OTHER_STARTS):
        refused.append("init_lora_weights")
    if refused:
        raise UserError(
            f"{name}: its {refused[0]} is {config[refused[0]]}, which is not supported. Merge it "
            "with peft, and use that model."
        )


def _check_shapes(parts: Parts, shape: tuple[int, ...], name: str) -> None:
    if missing := {"down", "up"} - parts.keys():
        raise UserError(f"{name} lacks its {min(missing)} matrix.")
    (outputs, inputs), down, up = shape, parts["down"].shape, parts["up"].shape
    if len(down) != 2 or (down[1], up) != (inputs, (outputs, down[0])):
        raise UserError(
            f"{name} has matrices of {list(down)} and {list(up)}, but the model's layer has "
            f"{inputs:,} inputs and {outputs:,} outputs. Name the model that it was trained on."
        )
    if "lengths" in parts and parts["lengths"].shape not in ((outputs,), (outputs, 1)):
        raise UserError(f"{name} is a DoRA over its inputs. Only one over outputs is supported.")


def _no_place(name: str, left: Sequence[str], total: int) -> UserError:
    if any(re.search("lokr_|hada_|lora_mid", each) for each in left):
        return UserError(f"{name} is a LyCORIS network. Only LoRA and DoRA are supported.")
    problem = f"{name}: the model has no place for {len(left):,} of its {total:,} layers"
    if not left or len(left) == total:
        return UserError(f"{problem}, such as {[*left, 'none'][0]}. Is it for another model?")
    start = re.match(r"lora_te|text_encoder|.*", left[0])
    return UserError(
        f"{problem}, such as {left[0]}. To do without them, list their patterns, as in "
        f"\"model.init_allow=['{start and start[0]}*']\"."
    )
