"""Loads `--format comfyui` exports with ComfyUI's own loaders, and compares weights and outputs.

The model has the released widths, which ComfyUI assumes, one main block and random weights. Stock
peft makes its adapters. `--python` must have ComfyUI's requirements, and `--comfyui` is its folder.
"""

import argparse
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from benchmarks.commands import DS_TRAIN, new_folder, timed

TARGETS = ["to_q", "to_k", "to_v", "to_out.0", "linear_1", "linear_2", "linear_3", "norm1.linear"]
STRENGTH, TOLERANCE = 0.8, 1e-5


def write_inputs(work: Path) -> None:
    import peft
    from diffusers import Lumina2Transformer2DModel

    torch.manual_seed(0)
    model = Lumina2Transformer2DModel(num_layers=1, cap_feat_dim=2304).requires_grad_(False)
    model.save_pretrained(work / "base")
    for name in ("lora", "dora"):
        config = peft.LoraConfig(r=4, lora_alpha=6, target_modules=TARGETS, use_dora=name == "dora")
        adapted = peft.get_peft_model(model, config)
        for parameter in filter(lambda each: each.requires_grad, adapted.parameters()):
            parameter.data += torch.randn_like(parameter) / 50
        adapted.save_pretrained(work / name)
        model = adapted.unload()
    inputs = {"x": torch.randn(1, 16, 8, 12), "t": torch.tensor([0.3])}
    save_file(inputs | {"text": torch.randn(1, 5, 2304)}, work / "inputs.safetensors")


@torch.no_grad()
def in_comfyui(work: Path, folder: Path, name: str) -> None:
    """This runs under `--python`."""
    sys.path.insert(0, str(folder))
    from comfy.cli_args import args

    args.cpu = True
    from comfy import lora, sd, utils

    model = sd.load_diffusion_model(str(work / "base.safetensors"), {"dtype": torch.float32})
    tensors = utils.load_torch_file(str(work / f"{name}.safetensors"), safe_load=True)
    mapped = lora.load_lora(tensors, lora.model_lora_keys_unet(model.model, {}))
    unread = tensors.keys() - {key for patch in mapped.values() for key in patch.loaded_keys}
    patched, _ = sd.load_lora_for_models(model, None, tensors, STRENGTH, 0)
    network = patched.patch_model(torch.device("cpu")).diffusion_model
    ours = load_file(work / "merged.safetensors")
    assert ours.keys() == network.state_dict().keys()
    error = max((ours[key] - value).abs().max() for key, value in network.state_dict().items())
    print(f"{name}: {len(unread)} of {len(tensors)} keys unread; weights differ by {error:.1e}")
    x, t, text = map(load_file(work / "inputs.safetensors").get, ("x", "t", "text"))
    # Its time and its velocity run the other way.
    save_file({"velocity": -network(x, 1 - t, text, 5).contiguous()}, work / "output.safetensors")
    sys.exit(bool(unread or error > TOLERANCE))


@torch.no_grad()
def output_error(work: Path) -> float:
    from ds_train.commands.inference.model import ModelSpec
    from ds_train.families.lumina.model import NextDiT, PackIndex
    from ds_train.nn.rows import patchify, unpatchify

    shape = ModelSpec.open(work / "base", [], None).trained.recipe.model.architecture()
    network, weights = NextDiT(shape, 16, 2304), load_file(work / "merged.safetensors")
    del weights["norm_final.weight"]
    network.load_state_dict(weights)
    x, t, text = map(load_file(work / "inputs.safetensors").get, ("x", "t", "text"))
    ours = unpatchify(
        network(patchify(x, 2), t, text[0], PackIndex.of([5], [0], [(4, 6)])), 2, 4, 6
    )
    return float((ours - load_file(work / "output.safetensors")["velocity"]).abs().max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--comfyui", type=Path, required=True)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--work", type=Path, default="runs/benchmark-comfyui")
    parser.add_argument("--load", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.load:
        in_comfyui(arguments.work, arguments.comfyui, arguments.load)
    write_inputs(work := new_folder(arguments.work))
    export = [*DS_TRAIN, "export", work / "base"]
    timed(*export, work / "base.safetensors")
    for name in ("lora", "dora"):
        timed(*export, work / f"{name}.safetensors", "--lora", work / name, "--adapter")
        timed(*export, work / "merged.safetensors", "--lora", work / name, "--strength", STRENGTH)
        flags = ["--comfyui", arguments.comfyui, "--work", work, "--load", name]
        timed(arguments.python, "-m", __spec__.name, *flags)
        print(f"{name}: the outputs differ by {output_error(work):.1e}")
        (work / "merged.safetensors").unlink()
    shutil.rmtree(work / "base")


if __name__ == "__main__":
    main()
