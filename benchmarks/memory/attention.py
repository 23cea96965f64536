"""The memory of a unified model's forward and backward pass, as its pack and its samples grow.

Each case runs in a process of its own, whose peak is measured from just before the pass.
"""

import multiprocessing
import os
import sys

import numpy as np
import torch

from ds_train.distributed.devices import peak_memory_bytes
from ds_train.families import load_family, load_recipe
from ds_train.families.unified.data.segments import Latents, Text, VaeImage
from ds_train.nn.execution.transfer import to_device

# Samples in the pack, and each one's tokens: all text, or a prompt and a square image.
CASES = [(kind, count, 1024) for kind in ("text", "image") for count in (8, 16, 32)]
CASES += [(kind, 32_768 // size, size) for kind in ("text", "image") for size in (4096, 16_384)]


def sample_of(family, kind: str, size: int) -> list:
    if kind == "text":
        return [Text(np.arange(size) % 256, "causal", np.arange(1), np.arange(1), np.ones(1))]
    side = round(size**0.5) - 1
    canvas = VaeImage(np.zeros((4 * side, 4 * side, 3), np.uint8), None)
    clean = Latents(family.vocabulary.image_markers, (side, side), canvas)
    prompt = Text(np.arange(size - side**2 - 2) % 256, "causal")
    return [prompt, family.maker.noised(clean, 0.5, np.random.default_rng(0))]


def measure(kind: str, count: int, size: int) -> tuple[int, int]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    settings = ["model.language.layers=1", "model.latents.grid=128"]
    family = load_family(load_recipe("bagel/tiny", settings))
    model = family.build_model().to(device)
    batch = family.collate([sample_of(family, kind, size) for _ in range(count)])
    inputs = family.prepare(to_device(batch, device))
    before = peak_memory_bytes(device)
    sum(family.losses(model, inputs).sums.values()).backward()
    spans = batch.stream.visibility.spans.long()
    return int((spans[:, 1::2] - spans[:, ::2]).sum()), peak_memory_bytes(device) - before


def main() -> None:
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # or glibc keeps what has been freed
    print("samples        tokens  visible pairs  memory")
    peaks = {}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for case in CASES:
            kind, count, size = case
            pairs, peaks[case] = pool.apply(measure, case)
            row = f"{count:>2} x {kind:<7}  {count * size:>6,}  {pairs / 1e6:>11.1f} M"
            print(f"{row}  {peaks[case] / 2**20:,.0f} MiB")
    print(f"a dense mask of 32,768 tokens takes {4 * 32_768**2 / 2**20:,.0f} MiB in the kernel")
    growth = max(peaks[kind, 32, 1024] / peaks[kind, 8, 1024] for kind in ("text", "image"))
    print(f"4 times the samples take {growth:.1f} times the memory; the square would be 16")
    sys.exit(growth > 5)


if __name__ == "__main__":
    main()
