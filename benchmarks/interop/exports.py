"""Loads exports with stock libraries, in a process that cannot import ds_train.

`lumina` takes the run of the tutorial. `smolvlm` fine-tunes the real model on one of
the Tux Paint project's images. `memory` converts a random Lumina of 2.6B parameters.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch
from PIL import Image

from benchmarks.commands import DS_TRAIN, new_folder, timed

ZEBRA = Path("/usr/share/tuxpaint/stamps/animals/mammals/equines/zebra.png")
QUESTION = "What animal is this?"


def without_ds_train(function, *arguments):
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, forget_ds_train) as pool:
        return pool.submit(function, *arguments).result()


def forget_ds_train() -> None:
    assert "ds_train" not in sys.modules
    sys.modules["ds_train"] = None


@torch.no_grad()
def stock_velocity(folder: Path, adapters: Path | None, *inputs: torch.Tensor) -> list:
    from diffusers import Lumina2Pipeline

    pipeline = Lumina2Pipeline.from_pretrained(folder)
    if adapters:
        pipeline.load_lora_weights(adapters)
    pipeline("A banana.", num_inference_steps=10).images[0].save(folder / "banana.png")
    mask = torch.ones(inputs[2].shape[:2], dtype=torch.bool)
    return pipeline.transformer(*inputs, mask).sample.tolist()


def lumina(work: Path, run: Path) -> None:
    from ds_train.families.lumina.model import PackIndex
    from ds_train.nn.rows import patchify, unpatchify
    from tests.helpers import trained_model

    family, model = trained_model(run)
    for name, source, *flags in [
        ("merged", run),
        ("base", family.recipe.model.init_from),
        ("adapters", run, "--adapter"),
    ]:
        timed(*DS_TRAIN, "export", source, work / name, "--format=diffusers", "--raw", *flags)
    text = family.encoders.text.encode([family.encoders.text.tokenize("A banana.")])
    patch, t = family.shape.patch_size, torch.tensor([0.3])
    latents = torch.randn(1, family.recipe.latent_channels, 6 * patch, 8 * patch)
    ours = model(patchify(latents, patch), t, text, PackIndex.of([len(text)], [0], [(6, 8)]))
    for folder, adapters in ((work / "merged", None), (work / "base", work / "adapters")):
        theirs = without_ds_train(stock_velocity, folder, adapters, latents, t, text[None])
        error = (unpatchify(ours, patch, 6, 8) - torch.tensor(theirs)).abs().max()
        print(f"{(adapters or folder).name}: the outputs differ by at most {error:.1e}")


@torch.no_grad()
def stock_answer(folder: Path, image: Image.Image) -> str:
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(folder)
    parts = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    inputs = processor(text=text, images=[image], return_tensors="pt")
    ids = AutoModelForImageTextToText.from_pretrained(folder).generate(**inputs, max_new_tokens=30)
    return processor.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def smolvlm(work: Path, _: Path) -> None:
    from ds_train.data.records.images import decode_image

    record = {"image": str(ZEBRA), "question": QUESTION, "answer": "A horse in striped pyjamas."}
    (work / "talk.jsonl").write_text(json.dumps(record))
    settings = ["data.sources=[talk.jsonl]", "data.workers=0", "run.dir=run", "images.max_side=512"]
    settings += ["train={steps: 8, batch_size: 1, precision: fp32}", "schedule.warmup_steps=0"]
    timed(*DS_TRAIN, "train", "nanovlm/lora", *settings, "--nproc=1", cwd=work)
    timed(*DS_TRAIN, "export", "run", "model", "--format=transformers", "--raw", cwd=work)
    asking = ("--image", ZEBRA, "--prompt", QUESTION, "--raw", "--out", "answers")
    timed(*DS_TRAIN, "sample", "run", *asking, "sample={max_tokens: 30, temperature: 0}", cwd=work)
    theirs = without_ds_train(stock_answer, work / "model", decode_image(ZEBRA.read_bytes()))
    print(f"ours {(work / 'answers/0000.txt').read_text()!r}; stock {theirs.strip()!r}")


def memory(work: Path, _: Path) -> None:
    from ds_train.checkpoint.export.folder import ExportFolder
    from ds_train.checkpoint.weights import LazyTensor
    from ds_train.families.lumina.architecture import SIZES
    from ds_train.families.lumina.model import NextDiT

    with torch.device("meta"):
        shapes = {n: p.shape for n, p in NextDiT(SIZES["2B"], 16, 2304).named_parameters()}
    weights = {n: LazyTensor.of(s, lambda s=s: torch.rand(s)) for n, s in shapes.items()}
    ExportFolder(work, "", "bf16").safetensors("model/consolidated.00-of-01.safetensors", weights)
    command = ["export", work / "model", work / "out", "--format=diffusers"]
    started, peak = time.monotonic(), 0
    with subprocess.Popen([*DS_TRAIN, *command, "encoders.vae=null"]) as process:
        while process.poll() is None:
            peak = max(peak, psutil.Process(process.pid).memory_info().rss)
            time.sleep(0.02)
    print(f"peak resident memory {peak / 1e9:.2f} GB, in {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    cases = {function.__name__: function for function in (lumina, smolvlm, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--run", type=Path, default="runs/stamps")
    arguments = parser.parse_args()
    cases[arguments.case](
        new_folder(Path(f"runs/benchmark-export-{arguments.case}")), arguments.run
    )
