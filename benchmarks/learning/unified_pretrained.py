"""Starts a unified model from SmolLM2-135M and SigLIP2, with DINOv2 as its teacher.

It compares the first causal logits with transformers', and each validation loss before and after.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.commands import DS_TRAIN, new_folder, read_lines, timed
from ds_train.commands.inference.model import load_model
from ds_train.families import load_family, load_recipe
from ds_train.families.unified.data.segments import Text
from ds_train.generation.batching import alone
from ds_train.generation.kv_cache import KVCache
from ds_train.trainer.start.weights import initial_weights, with_backbones

RECIPE, TOLERANCE = "llada_o/smollm2", 1e-3
SENTENCE = "The lighthouse keeper counted 214 ships that winter, and wrote each name in a book."


@torch.no_grad()
def largest_difference() -> float:
    family = load_family(load_recipe(RECIPE))
    with torch.device("meta"):
        shapes = {name: tuple(p.shape) for name, p in family.build_model().named_parameters()}
    drawn = initial_weights(family, None, shapes, shapes)
    weights = with_backbones(drawn, family.backbones()).weights
    model = load_model(family, weights, torch.device("cpu"), torch.float32)
    ids = family.vocabulary.encode(SENTENCE)
    text = Text(ids, "causal", np.arange(len(ids)))
    family.load_encoders(torch.device("cpu"), torch.float32)
    ours = family.server(model, alone)([family.runner.request(KVCache(), text)])[0].logits
    path = family.recipe.model.language.path
    stock = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    theirs = stock(torch.from_numpy(ids)[None]).logits[0]
    return float((ours[:, : theirs.shape[1]] - theirs).abs().max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default="runs/benchmark-unified-pretrained")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    work = new_folder(arguments.work)
    difference = largest_difference()
    seconds = timed(*DS_TRAIN, "train", RECIPE, f"run.dir={work}", *arguments.overrides)
    first, *_, last = read_lines(work / "validation.jsonl")
    terms = [name for name in first if name.startswith("loss/")]
    print(f"largest difference from SmolLM2's logits: {difference:.1e} (target {TOLERANCE:.0e})")
    for term in terms:
        print(f"validation {term}: {first[term]:.3f} -> {last[term]:.3f}")
    print(f"training {seconds:.0f} s")
    sys.exit(difference > TOLERANCE or any(last[term] >= first[term] for term in terms))


if __name__ == "__main__":
    main()
