"""DPO in every family, on the real engine."""

import json
import math
import shutil

import numpy as np
import pytest
import torch

from ds_train.commands.inference.evaluate import evaluate
from ds_train.commands.inference.inputs import SourceArgument
from ds_train.errors import UserError
from tests import faults
from tests.commands.check.helpers import checked
from tests.families.unified.helpers import SMALL
from tests.helpers import (
    assert_same_state,
    build_family,
    build_planner,
    image_bytes,
    read_lines,
    refusal,
    train,
    write_tar,
    zero_config,
)

pytestmark = pytest.mark.timeout(250)
STEPS, KINDS = 6, ("weights", "ema", "exp_avg", "reference")
LORA = "lora={rank: 2, allow_random_base: true}"
FAMILIES = ["lumina", "nanovlm", "llada2", "bagel", "llada_o", "modus"]


def write_pairs(path, kinds):
    files = {}
    for number in range(12):
        kind, name = kinds[number % len(kinds)], f"{number:02d}"
        record = {"prompt": "which " + "one " * (number % 3)}
        size, color = (24, 16 + 8 * (number % 2)), (20 * number, 200, 30)
        if kind in ("text", "seen"):
            record |= {"chosen": f"yes {number}", "rejected": "no " * (1 + number)}
        else:
            files[f"{name}.chosen.png"] = image_bytes(size, color=color)
            files[f"{name}.rejected.png"] = image_bytes((32, 16), color=color[::-1])
        if kind in ("seen", "edit"):
            files[f"{name}.png"] = image_bytes(size, color="gray")
        files[f"{name}.json"] = json.dumps(record)
    return write_tar(path, files)


def settings_of(family, folder):
    kinds = {"lumina": ["drawn"], "nanovlm": ["seen", "text"], "llada2": ["text"]}
    own = [] if family in kinds else SMALL
    pairs = write_pairs(folder / "a.tar", kinds.get(family, ["drawn", "text", "seen", "edit"]))
    return [
        *own,
        f"data={{sources: [{pairs}], workers: 0}}",
        f"validation={{sources: [{{path: {pairs}, limit: 4}}], every: 3, examples: 0}}",
        "validation={at_start: true, weights: raw}",
        f"train={{steps: {STEPS}, batch_size: 3, precision: fp32}}",
        # With the default, Adam would blow up the rounding of gradients that are really zero.
        "optimizer={lr: 3e-4, eps: 1e-4}",
        "schedule={kind: constant, warmup_steps: 0}",
        "checkpoint.every=3",
        "ema.decay=0.8",
        "log.every=1",
        "sample={prompts: [], images: []}",
        "preference={}",
    ]


def cut_back(run, path):
    shutil.copytree(run.path, path, symlinks=True, ignore=lambda *_: [f"step-{STEPS:08d}", "best"])
    return path


QUICK = [
    ("lumina", ["preference.supervised_weight=0.5", "flow.pooled_weight=0"], "zero3"),
    ("llada2", [LORA, "diffusion={complementary: true, editing: {}}"], "zero2"),
    ("bagel", [], "zero3"),
]
# Of a random model, the layer that gives the velocity is zero.
ZERO_PARTS = {"lumina": "output"} | dict.fromkeys(["bagel", "llada_o", "modus"], "latents")
SLOW = [
    (family, own, "zero3")
    for family in FAMILIES
    for own in ([], [LORA, f"lora.full_parts=[{ZERO_PARTS.get(family, '')}]"])
]
SLOW += [("llada2", [], zero) for zero in ("zero1", "zero3_offload", "zero3_hybrid")]
SLOW += [
    ("nanovlm", [LORA, "lora={dropout: 0.2, full_parts: [projector], quantize: nf4}"], "zero2")
]


@pytest.mark.parametrize(
    ("family", "own", "zero"), [*QUICK, *(pytest.param(*c, marks=pytest.mark.slow) for c in SLOW)]
)
def test_it_starts_at_ln_2_and_resumes_on_any_layout(tmp_path, family, own, zero):
    settings, recipe = [*settings_of(family, tmp_path), *own], f"{family}/tiny"
    alone = train(tmp_path / "alone", *settings, recipe=recipe)
    first, checks = alone.metrics[0], read_lines(alone.path / "validation.jsonl")
    for line in (first, checks[0]):
        assert line["loss/preference"] == pytest.approx(math.log(2), abs=1e-6)
        assert (line["preference/margin"], line["preference/accuracy"]) == (0, 0.5)
    assert alone.curve("preference/margin")[1:].all()
    assert not alone.curve("skipped").any()
    assert alone.tensors("reference").keys() == set(alone.checkpoint.manifest.trained)

    again = train(cut_back(alone, tmp_path / "again"), *settings, recipe=recipe)
    assert_same_state(again, alone, KINDS)

    # One pair at a time, so that a rank is idle in the second micro-batch.
    layout = [zero_config(tmp_path, zero), "train.micro_batch_tokens=1"]
    two = train(cut_back(alone, tmp_path / "two"), *settings, *layout, ranks=2, recipe=recipe)
    np.testing.assert_allclose(two.curve(), alone.curve(), rtol=1e-4)
    assert_same_state(two, alone, ["reference"])
    assert_same_state(two, alone, ["weights"], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("own", [[], [LORA]])
@pytest.mark.parametrize(
    "layout", [["parallel.experts=2"], ["deepspeed=zero3"], ["train.compile=true"]]
)
def test_a_run_that_begins_on_two_ranks_goes_on_alone(tmp_path, layout, own):
    settings, recipe = [*settings_of("llada2", tmp_path), *own], "llada2/tiny"
    layout = [zero_config(tmp_path), "train.activation_checkpointing=true", *layout]
    two = train(tmp_path / "two", *settings, *layout, ranks=2, recipe=recipe)
    assert two.curve()[0] == pytest.approx(math.log(2), rel=1e-4)
    for start in (tmp_path / "alone", cut_back(two, tmp_path / "moved")):
        alone = train(start, *settings, recipe=recipe)
        np.testing.assert_allclose(alone.curve(), two.curve(), rtol=1e-4)


def print_fetches(step):
    """For each module with weights, whether they were asked for before it needed them."""
    from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator
    from deepspeed.utils import z3_leaf_module

    def report(_, module, forward=True):
        if states := {
            each.ds_status.name for each in module.parameters(recurse=z3_leaf_module(module))
        }:
            print("fetched", "late" if "NOT_AVAILABLE" in states else "ahead", flush=True)

    faults._during_steps(
        0,
        [step],
        lambda _: faults._before(PartitionedParameterCoordinator, "fetch_sub_module", report),
    )


def test_zero_3_prefetches_for_the_reference_and_for_the_model(tmp_path):
    settings = [*settings_of("nanovlm", tmp_path), zero_config(tmp_path), "train.steps=4"]
    settings += ["validation={sources: [], at_start: false}"]
    status, run = faults.train_with(
        (print_fetches, 4), tmp_path / "run", *settings, recipe="nanovlm/tiny"
    )
    assert status == 0, run.output
    assert "fetched ahead" in run.output and "fetched late" not in run.output


def test_the_reference_is_the_starting_model_with_its_adapters(tmp_path):
    plain = train(
        tmp_path / "plain", LORA, "train.steps=3", "validation.examples=0", recipe="llada2/tiny"
    )
    settings = [*settings_of("llada2", tmp_path), LORA, f"model.init_from={plain.path}"]
    run = train(tmp_path / "run", *settings, recipe="llada2/tiny")
    reference, start = run.tensors("reference"), plain.tensors()
    assert all("lora_" in name and value.any() for name, value in reference.items())
    torch.testing.assert_close(reference, {name: start[name] for name in reference}, rtol=0, atol=0)
    assert run.curve()[0] == pytest.approx(math.log(2))

    source, logged = SourceArgument("validation"), read_lines(run.path / "validation.jsonl")[-1]
    (result,) = evaluate([run.path], source, ["loss", "exact"], tmp_path / "scores", ema=False)
    for name in ("loss", "preference/margin", "preference/accuracy"):
        assert result[name] == pytest.approx(logged[name], rel=1e-4)
    assert read_lines(tmp_path / "scores/predictions.jsonl")[0]["reference"] == "yes 0"
    with pytest.raises(UserError, match="holds no reference"):
        evaluate([plain.path], source, ["loss"], tmp_path / "none", overrides=["preference={}"])

    longer = [*settings, "train.steps=9"]
    frozen = refusal(run.path, *longer, "optimizer.part_lr.mlp=0", recipe="llada2/tiny")
    assert "holds a different run" in frozen or "another model" in frozen
    without = [
        *longer,
        "preference=null",
        "data.sources=[builtin:sorting]",
        "validation.sources=[]",
    ]
    assert "preference" in refusal(
        run.path, *without, "data.on_change=restart", recipe="llada2/tiny"
    )


@pytest.mark.parametrize("family", ["lumina", "bagel"])
def test_both_images_take_one_bucket_one_time_and_one_noise(tmp_path, family):
    own = build_family(*settings_of(family, tmp_path), recipe=f"{family}/tiny")
    plan = next(build_planner(own).steps((0,)))
    pairs = [own.encode(visit.read()) for visit in plan.visits if "chosen.png" in visit.members]
    assert pairs
    for pair in pairs:
        chosen, rejected = (side.views[0] if family == "lumina" else side[-1] for side in pair)
        assert (chosen.grid, chosen.t) == (rejected.grid, rejected.t)
        np.testing.assert_array_equal(chosen.noise, rejected.noise)


@pytest.mark.parametrize("family", ["lumina", "llada2"])
def test_check_shows_both_sides_and_counts_the_reference(tmp_path, family):
    checked(tmp_path, *settings_of(family, tmp_path), recipe=f"{family}/tiny", samples=2)
    page = next(tmp_path.rglob("check.html")).read_text()
    assert page.count(">chosen</b>") == page.count(">rejected</b>") > 0
    assert "reference" in page
