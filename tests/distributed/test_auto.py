"""The `auto` settings: what they choose, and that it changes no result."""

import re
import shlex
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from ds_train.commands.check.data import Data
from ds_train.commands.train.preflight import preflight
from ds_train.data.binpack import bin_pack
from ds_train.distributed.choice import Recompute
from ds_train.distributed.layout.auto import choose
from ds_train.distributed.layout.hardware import GIB, USABLE, Hardware
from ds_train.distributed.layout.memory import Estimator
from ds_train.errors import UserError
from ds_train.families import load_family
from tests import faults
from tests.commands.check.helpers import Page, checked
from tests.faults import train_with
from tests.helpers import assert_same_state, read_lines, train, zero_config

pytestmark = pytest.mark.timeout(250)
AUTO = "train={micro_batch_tokens: auto, activation_checkpointing: auto}"


def estimator_of(*overrides, gpus=1, recipe="lumina/tiny"):
    recipe, zero = preflight(recipe, overrides)
    family = load_family(recipe)
    hardware = Hardware(gpus, gpus, 80, "bf16", "H100")
    return Estimator(family, lambda: family, zero, Data(family).workload, hardware)


def with_room(estimator, num_bytes):
    return replace(estimator, hardware=replace(estimator.hardware, gib=num_bytes / USABLE / GIB))


@pytest.mark.parametrize(("attention", "is_selective"), [("block", False), ("full", True)])
def test_eager_blocks_keep_flex_attention_for_masks(attention, is_selective):
    own = [AUTO, "train={steps: 1, compile: false}", f"diffusion.attention={attention}"]
    estimator = estimator_of(*own, recipe="llada2/tiny")
    alone = replace(choose(estimator).choice, micro_batch_tokens=estimator.workload.survey.longest)
    estimator = with_room(estimator, estimator.need(alone).on_gpu - 1)
    recompute = choose(estimator).choice.recompute
    assert any(recompute) and bool(recompute.selective) == is_selective


def test_less_memory_costs_the_micro_batch_then_selective_then_full_recomputation(small):
    estimator = estimator_of(*small, AUTO, "train.batch_size=8")
    roomy = estimator.need(choose(estimator).choice)
    assert roomy.choice.recompute == Recompute()
    assert estimator.workload.packing(roomy.choice.micro_batch_tokens, 1).micro_batches == 1

    state, seen = roomy.on_gpu - roomy.passing.num_bytes, []
    for share in np.geomspace(0.9, 0.02, 30):
        tight = with_room(estimator, state + share * roomy.passing.num_bytes)
        choice, reasons = choose(tight)
        seen.append((sum(choice.recompute), choice.recompute.full))
        assert tight.need(choice).fits != ("may run out" in "".join(reasons))
        if any(choice.recompute):  # only when not even one sample at a time fits without
            alone = replace(choice, micro_batch_tokens=estimator.workload.survey.longest)
            assert not tight.need(replace(alone, recompute=Recompute())).fits
    blocks = 4
    assert seen == sorted(seen) and (seen[0], seen[-1]) == ((0, 0), (blocks, blocks))
    assert any(0 < count < blocks for count, _ in seen), "some blocks alone should have been enough"
    assert all(count == blocks for count, full in seen if full)


@pytest.mark.parametrize("limit", [70, 100, 200])
def test_no_later_micro_batch_is_heavier_than_the_one_that_was_counted(small, limit):
    workload = estimator_of(*small, "train.batch_size=8").workload
    counted = [each.cost for each in workload.costliest(limit)]
    assert sum(cost.tokens for cost in counted) <= limit
    steps = workload.planner.steps(workload.planner.start)
    for _, plan in zip(range(300), steps, strict=False):
        for batch in bin_pack(plan.costs, 1, limit)[0]:
            assert sum(plan.costs[n].work for n in batch) <= 1.1 * sum(c.work for c in counted)


def test_less_memory_raises_the_stage_and_then_offloads():
    wide = "model={width: 3072, layers: 24, heads: 24, kv_heads: 8, rope_dims: [32, 48, 48]}"
    estimator = estimator_of(wide, "deepspeed=auto", "train={steps: 1, batch_size: 8}", gpus=8)
    chosen = [choose(with_room(estimator, gib * GIB)).choice.deepspeed for gib in (40, 14, 10.5, 4)]
    assert chosen == ["zero1", "zero2", "zero3", "zero3_offload"]

    fixed = estimator.varied(["deepspeed=zero3"])
    kept = [choose(with_room(fixed, gib * GIB)).choice.keeps_gathered for gib in (40, 10.5)]
    assert kept == [True, False]


@pytest.mark.parametrize(
    ("overrides", "compiles"),
    [
        (["train.steps=100"], False),
        (["train.steps=1e6"], True),
        (["train.steps=1e6", "train.compile=false"], False),
        (["train.steps=1e6", "train.detect_anomaly=true"], False),
        (["train={steps: 1, attention: flex, activation_checkpointing: selective}"], True),
    ],
)
def test_a_gpu_compiles_where_the_run_repays_it(overrides, compiles):
    estimator = estimator_of(*overrides)
    assert choose(estimator).choice.compile == compiles
    if "flex" not in overrides[0]:
        on_cpu = replace(estimator, hardware=replace(estimator.hardware, name="CPU"))
        assert not choose(on_cpu).choice.compile


def test_a_family_that_cannot_be_estimated_gets_careful_settings(small, monkeypatch):
    estimator = estimator_of(*small, AUTO, gpus=2)
    monkeypatch.setattr(estimator.family, "losses", lambda _, inputs: inputs.t[0].item())
    choice, reasons = choose(estimator)
    assert choice.recompute.full >= 4 and not choice.keeps_gathered
    assert "reads the value of a tensor" in "".join(reasons)


def test_check_says_what_was_chosen_and_what_a_host_needs(tmp_path, small, capsys):
    need = checked(tmp_path, *small, AUTO, "deepspeed=zero3_offload", gpus=2).need
    for text in (capsys.readouterr().out, Page(tmp_path).text()):
        assert "no activation checkpointing: the activations fit" in text
        assert "a rank's whole share of a step" in text and "A host with 2 GPU(s) needs" in text
    items = {item.name: item.num_bytes for item in need.host_items}
    # Master weights, two moments and the EMA.
    assert items["a checkpoint's copy"] == pytest.approx(16 * need.meta_model.count(True), rel=0.01)
    assert 0 < items["pinned buffers' rounding"] < items["offloaded state"] == 2 * need.offloaded


@pytest.mark.parametrize("key", ["micro_batch_tokens", "activation_checkpointing", "compile"])
def test_a_misspelt_auto_gives_one_line(key):
    with pytest.raises(
        UserError, match=rf"^command line: train.{key}: should be .* auto, but is 'atuo'.$"
    ):
        preflight("lumina/tiny", [f"train.{key}=atuo"])


def test_a_tight_choice_on_two_ranks_is_the_plain_run(tmp_path, baseline, small):
    unstated = {"stage3_param_persistence_threshold": "auto", "reduce_bucket_size": 1000}
    settings = [*small, AUTO, zero_config(tmp_path, zero_optimization=unstated)]
    estimator = estimator_of(*settings, gpus=2)
    estimator = replace(estimator, hardware=Hardware(2, 2, 80, "fp32", "CPU"))
    alone = replace(choose(estimator).choice, micro_batch_tokens=estimator.workload.survey.longest)
    need = estimator.need(alone)
    gib = (need.on_gpu - 0.3 * need.passing.num_bytes) / USABLE / GIB
    run = train(tmp_path / "run", *settings, f"train.memory_gib={gib:.8f}", ranks=2)
    assert re.search(r"selective in [123] of 4 blocks: the least that fits", run.output)
    assert "micro_batch_tokens: auto" in (run.path / "recipe.yaml").read_text()
    np.testing.assert_allclose(run.curve(), baseline.curve(), rtol=1e-4)
    assert_same_state(run, baseline, atol=2e-5)


def count_collectives(file):
    """Writes how many of each kind rank 0 began in each step."""
    import json

    from deepspeed.comm.torch import TorchBackend

    from ds_train.trainer.trainer import Trainer

    counts = Counter()
    for name in ("all_gather_into_tensor", "reduce_scatter_tensor"):
        faults._before(TorchBackend, name, lambda *_, name=name: counts.update([name]))

    def note(trainer, *_):
        if trainer.ranks.is_first:
            with file.open("a") as lines:
                print(json.dumps(counts), file=lines)
        counts.clear()

    faults._before(Trainer, "train_step", note)


@pytest.mark.parametrize(
    "lora", [[], ["lora={rank: 2, allow_random_base: true}", "optimizer.part_lr={text: 0}"]]
)
def test_weights_are_gathered_once_a_step_where_they_fit(tmp_path, small, lora):
    settings = [*small, *lora, "train={steps: 5, micro_batch_tokens: 1}"]
    status, run = train_with((count_collectives, tmp_path / "log"), tmp_path / "run", *settings)
    assert status == 0 and "weights stay gathered" in run.output, run.output
    last = read_lines(tmp_path / "log")[-1]
    assert (last["all_gather_into_tensor"], last["reduce_scatter_tensor"]) == (1, 3)


def test_small_weights_share_one_gather_where_the_large_ones_do_not_stay(tmp_path, baseline, small):
    limits = {"stage3_param_persistence_threshold": 600, "stage3_max_reuse_distance": 10**9}
    settings = [*small, "train.steps=6", zero_config(tmp_path, zero_optimization=limits)]
    status, run = train_with((count_collectives, tmp_path / "log"), tmp_path / "run", *settings)
    assert status == 0 and "stay gathered" not in run.output, run.output
    assert read_lines(tmp_path / "log")[-1]["all_gather_into_tensor"] <= 3
    np.testing.assert_allclose(run.curve(), baseline.curve()[:6], rtol=1e-4)


def run_out_above(patches):
    """As the allocator itself fails."""
    from ds_train.families.lumina.family import Lumina

    def allocate(_family, _model, inputs):
        if len(inputs.noise) > patches and not inputs.noise.is_meta:
            torch.empty(2**60, dtype=torch.uint8)

    faults._before(Lumina, "losses", allocate)


@pytest.mark.parametrize(("ranks", "own"), [(1, []), (2, [AUTO])])
def test_running_out_of_memory_names_overrides_that_fit(tmp_path, baseline, small, ranks, own):
    fault, settings = (run_out_above, 70), [*small, *own, "train.steps=4"]
    status, run = train_with(fault, tmp_path, *settings, ranks=ranks)
    assert status == 2 and "Traceback" not in run.output, run.output
    assert "ran out of memory while computing step" in run.output
    advice = re.findall(r"^  (train\..*)  \(about", run.output, re.MULTILINE)
    status, run = train_with(fault, tmp_path, *settings, *shlex.split(advice[-1]), ranks=ranks)
    assert status == 0, run.output
    np.testing.assert_allclose(run.curve(), baseline.curve()[:4], rtol=1e-4)


def without_a_compiler():
    import torch._inductor.config

    torch._inductor.config.cpp.cxx = ("/no/such/compiler",)


def test_training_goes_on_eagerly_when_compiling_fails(tmp_path, baseline, small):
    settings = [*small, "train={steps: 3, compile: true, activation_checkpointing: true}"]
    status, run = train_with((without_a_compiler,), tmp_path, *settings, ranks=1)
    assert status == 0 and run.output.count("goes on eagerly") == 1, run.output
    assert "compiler" in run.output and "Traceback" not in run.output
    np.testing.assert_array_equal(run.curve(), baseline.curve()[:3])
