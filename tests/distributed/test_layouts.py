"""The hardware layout never changes the run."""

import itertools

import numpy as np
import pytest
import torch

from ds_train.trainer.start.weights import initial_weights
from ds_train.trainer.step import lr_factor
from tests.helpers import (
    assert_same_state,
    build_family,
    build_planner,
    train,
    write_image_shards,
    zero_config,
)

pytestmark = pytest.mark.timeout(200)


def plain_pytorch(overrides):
    """The same run without DeepSpeed, a loader or packing: one sample at a time."""
    family = build_family(*overrides)
    recipe, model = family.recipe, family.build_model()
    parameters = dict(model.named_parameters())
    shapes = {name: tuple(value.shape) for name, value in parameters.items()}
    start = initial_weights(family, None, shapes, parameters).weights
    model.load_state_dict({name: value.read() for name, value in start.items()})
    peaks = {name: recipe.optimizer.peak_lr(family.part_of(name)) for name in parameters}
    trained = {name: value for name, value in parameters.items() if peaks[name]}
    optimizer = torch.optim.AdamW(
        [{"params": [value], "peak": peaks[name]} for name, value in trained.items()],
        **recipe.optimizer.model_dump(include={"betas", "eps", "weight_decay"}),
    )
    ema = {name: value.detach().clone() for name, value in trained.items()}
    planner = build_planner(family)
    losses, norms = [], []
    for step, plan in enumerate(itertools.islice(planner.steps(planner.start), recipe.train.steps)):
        loss = 0
        for visit in plan.visits:
            batch = family.collate([family.encode(visit.read())])
            sums = family.losses(model, family.prepare(batch)).sums
            loss += (sums["flow"] + recipe.flow.pooled_weight * sums["pooled"]) / len(plan.visits)
        model.zero_grad()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(trained.values(), recipe.optimizer.clip).item())
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * lr_factor(recipe.schedule, step, recipe.train.steps)
        optimizer.step()
        for name, value in trained.items():
            ema[name] = recipe.ema.decay * ema[name] + (1 - recipe.ema.decay) * value.detach()
        losses.append(loss.item())
    return losses, norms, model.state_dict(), ema


def assert_matches_plain_pytorch(run, overrides):
    losses, norms, weights, ema = plain_pytorch(overrides)
    np.testing.assert_allclose(run.curve(), losses, rtol=1e-5)
    np.testing.assert_allclose(run.curve("grad_norm"), norms, rtol=1e-4)
    torch.testing.assert_close(run.tensors(), dict(weights), rtol=0, atol=2e-5)
    torch.testing.assert_close(run.tensors("ema"), ema, rtol=0, atol=2e-5)


def test_weights_and_ema_match_a_plain_pytorch_loop(baseline, small):
    assert baseline.curve("grad_norm").max() > 0.5, "the run should exercise clipping"
    assert baseline.curve()[-5:].mean() < 0.8 * baseline.curve()[:5].mean()
    assert_matches_plain_pytorch(baseline, small)


@pytest.mark.parametrize(
    ("ranks", "workers", "micro_tokens", "config"),
    [
        (1, 2, 70, "zero3"),
        pytest.param(2, 0, 10_000, "zero3", marks=pytest.mark.slow),
        (2, 2, 70, "zero3"),
        pytest.param(1, 0, 70, "zero2", marks=pytest.mark.slow),
        (2, 2, 10_000, "zero2"),
        pytest.param(2, 0, 70, "zero2", marks=pytest.mark.slow),
        (1, 2, 10_000, "zero1"),
        (2, 0, 70, "zero1"),
        (2, 0, 70, "zero3_offload"),
        (3, 0, 1, "zero3"),
    ],
)
def test_layout_changes_nothing(tmp_path, baseline, small, ranks, workers, micro_tokens, config):
    layout = [f"data.workers={workers}", f"train.micro_batch_tokens={micro_tokens}"]
    run = train(tmp_path / "run", *small, *layout, zero_config(tmp_path, config), ranks=ranks)
    for name in ("loss", "loss/flow", "loss/pooled", "grad_norm"):
        np.testing.assert_allclose(run.curve(name), baseline.curve(name), rtol=1e-4)
    assert list(run.curve("tokens")) == list(baseline.curve("tokens"))
    assert_same_state(run, baseline, atol=2e-5)


def test_hybrid_sharding_with_previews_changes_nothing(tmp_path, baseline, small):
    config = zero_config(tmp_path, zero_optimization={"zero_hpz_partition_size": 2})
    previews = ["train.steps=6", "sample={every: 2, prompts: [a picture]}"]
    run = train(tmp_path / "run", *small, *previews, config, ranks=4)
    np.testing.assert_allclose(run.curve(), baseline.curve()[:6], rtol=1e-5)


def test_workers_change_no_bit(tmp_path, baseline, small):
    assert_same_state(train(tmp_path, *small, "data.workers=2"), baseline)


@pytest.mark.parametrize(
    ("config", "frozen"),
    [
        ("zero3", "{}"),
        ("zero3", "{text: 0, image: 0, time: 0}"),
        ("zero3_hybrid", "{blocks: 0}"),
        ("zero2", "{image: 0}"),
    ],
)
def test_activation_checkpointing_and_frozen_parts(tmp_path, small, config, frozen):
    overrides = [*small, "train.steps=6", f"optimizer.part_lr={frozen}"]
    layout = ["train.activation_checkpointing=true", "train.micro_batch_tokens=70"]
    run = train(tmp_path / "run", *overrides, *layout, zero_config(tmp_path, config), ranks=2)
    assert_matches_plain_pytorch(run, overrides)
    assert set(run.tensors("exp_avg")) == set(run.tensors("ema"))


@pytest.mark.parametrize("config", ["zero3", "zero2", "zero1"])
def test_one_shard_on_two_ranks_of_which_one_gets_nothing(tmp_path, small, config):
    shard = write_image_shards(tmp_path / "data", [3])
    overrides = [*small, f"data.sources=[{{path: {shard}}}]", "train={steps: 5, batch_size: 1}"]
    run = train(tmp_path / "run", *overrides, zero_config(tmp_path, config), ranks=2)
    assert_matches_plain_pytorch(run, overrides)


def test_a_batch_of_tokens_is_the_same_on_two_ranks(tmp_path, small):
    overrides = [*small, "train={steps: 5, batch_tokens: 200}"]
    run = train(tmp_path, *overrides, ranks=2)
    assert_matches_plain_pytorch(run, overrides)
    assert all(130 < tokens <= 200 for tokens in np.diff(run.curve("tokens")))


def test_initial_weights_are_identical_at_any_rank_count(tmp_path, small):
    unmoved = [*small, "train.steps=1", "schedule.start=0"]
    one = train(tmp_path / "one", *unmoved)
    three = train(tmp_path / "three", *unmoved, "train.precision=bf16", ranks=3)
    other_seed = train(tmp_path / "seed", *unmoved, "run.seed=1")
    assert_same_state(one, three, kinds=["weights", "ema"])
    name = "layers.0.attention.qkv.weight"
    assert not torch.equal(one.tensors()[name], other_seed.tensors()[name])


@pytest.mark.parametrize(
    ("precision", "fp32_reduce", "config", "tolerance"),
    [
        ("tf32", False, "zero3", 1e-5),
        ("bf16", False, "zero3", 2e-2),
        ("bf16", True, "zero3_offload", 2e-2),
        ("bf16", True, "zero2", 2e-2),
        pytest.param("bf16", True, "zero1", 2e-2, marks=pytest.mark.slow),
        ("fp16", True, "zero3", 3e-3),
        ("fp16", False, "zero1", 3e-3),
    ],
)
def test_precisions_follow_fp32(
    tmp_path, baseline, small, precision, fp32_reduce, config, tolerance
):
    settings = f"train={{steps: 8, precision: {precision}, fp32_reduce: {fp32_reduce}}}"
    zero = zero_config(tmp_path, config, fp16={"initial_scale_power": 8})
    run = train(tmp_path / "run", *small, settings, "train.micro_batch_tokens=70", zero, ranks=2)
    assert f"CPU, {precision}" in run.output
    np.testing.assert_allclose(run.curve(), baseline.curve()[:8], rtol=tolerance)
    norms = baseline.curve("grad_norm")[:8]
    np.testing.assert_allclose(run.curve("grad_norm"), norms, rtol=5 * tolerance)
