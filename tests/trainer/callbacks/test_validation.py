"""Validation, the best checkpoint and the figures by source, shown on Lumina."""

import numpy as np
import pytest
import torch

from ds_train.checkpoint.format import Checkpoint
from ds_train.commands.inference.model import load_model
from ds_train.data.dataset import open_sources, open_validation_sources, visits_in_order
from tests.commands.check.helpers import refused
from tests.helpers import (
    assert_same_state,
    build_family,
    read_lines,
    train,
    write_image_shards,
    write_tar,
    zero_config,
)

pytestmark = pytest.mark.timeout(200)


@pytest.fixture(scope="module")
def validating(tmp_path_factory, small):
    folder = write_image_shards(tmp_path_factory.mktemp("held"), [4, 3], prefix="v")
    write_tar(folder / "bad.tar", {"bad.txt": "no picture"})
    return [*small, f"validation={{sources: [{{path: {folder}, name: held}}], every: 10}}"]


def results(run):
    return read_lines(run.path / "validation.jsonl")


def one_by_one(run, overrides, ema):
    family = build_family(*overrides)
    model = load_model(
        family, run.checkpoint.model_weights(ema), torch.device("cpu"), torch.float32
    )
    losses = []
    for visit in visits_in_order(
        open_validation_sources(family.recipe, open_sources(family.recipe.data))
    ):
        if visit.key != "bad":
            sums = family.losses(
                model, family.prepare(family.collate([family.encode(visit.read())]))
            ).sums
            losses.append((sums["flow"] + 0.25 * sums["pooled"]).item())
    return np.mean(losses)


def test_it_counts_each_sample_once_and_changes_no_bit_of_training(tmp_path, baseline, validating):
    run = train(tmp_path, *validating, "validation.at_start=true", "data.workers=1")
    assert_same_state(run, baseline)
    assert list(run.curve()) == list(baseline.curve())
    counted = [(line["step"], line["samples"], line["skipped"]) for line in results(run)]
    assert counted == [(0, 7, 1), (10, 7, 1), (20, 7, 1)]
    last = results(run)[-1]
    assert last["loss"] == pytest.approx(one_by_one(run, validating, ema=True), rel=1e-5)
    assert last["source/held/loss"] == pytest.approx(last["loss"])
    assert {line["key"] for line in read_lines(run.path / "skipped.jsonl")} == {"bad"}


@pytest.mark.parametrize("config", ["zero3", "zero2"])
def test_raw_weights_on_three_ranks(tmp_path, validating, config):
    layout = [zero_config(tmp_path, config), "train={steps: 3, micro_batch_tokens: 1}"]
    run = train(tmp_path / "run", *validating, *layout, "validation.weights=raw", ranks=3)
    (line,) = results(run)
    assert line["loss"] == pytest.approx(one_by_one(run, validating, ema=False), rel=1e-5)


def test_the_noise_is_the_same_at_every_step(tmp_path, validating):
    unmoved = ["optimizer={lr: 1e-30, part_lr: {text: 0}}", "train.steps=3", "validation.every=1"]
    assert len({line["loss"] for line in results(train(tmp_path, *validating, *unmoved))}) == 1


def test_the_best_checkpoint_outlives_pruning_and_a_resume(tmp_path, validating):
    overrides = [*validating, "validation={every: 1, weights: raw}", "checkpoint.every=4"]
    run = train(tmp_path, *overrides, "train.steps=7", "checkpoint.keep=2")

    def kept():
        return sorted(path.name[-2:] for path in (tmp_path / "checkpoints").glob("step-*"))

    assert kept() == ["04", "07"], "a checkpoint that was written for being best goes when beaten"
    run = train(tmp_path, *overrides, "train.steps=9", "optimizer.lr=3", "checkpoint.keep=1")
    best = min(results(run), key=lambda line: line["loss"])
    assert [line["step"] for line in results(run)] == list(range(1, 10)) and best["step"] == 7
    assert kept() == ["07", "09"]
    assert Checkpoint.find(tmp_path / "checkpoints/best").manifest.progress.step == 7

    run = train(tmp_path, *overrides, "train.steps=10", "flow.pooled_weight=9")
    assert run.checkpoint.manifest.progress.best.step == 10, "another objective starts afresh"


def test_each_source_has_its_loss_samples_and_tokens(tmp_path, small, shards):
    few = write_image_shards(tmp_path / "few", [3], prefix="few")
    sources = (
        f"data.sources=[{{path: {shards}, name: many, weight: 3}}, {{path: {few}, weight: 2}}]"
    )
    train(tmp_path / "run", *small, sources, "train.steps=2", ranks=2)
    run = train(tmp_path / "run", *small, sources, "train.steps=4")
    alone = train(tmp_path / "alone", *small, sources, "train={steps: 4, micro_batch_tokens: 1}")
    many, few = (run.curve(f"source/{name}/loss") for name in ("many", "few"))
    np.testing.assert_allclose((3 * many + 2 * few) / 5, run.curve(), rtol=1e-6)
    np.testing.assert_allclose(few, alone.curve("source/few/loss"), rtol=1e-5)
    assert list(run.curve("source/few/samples")) == [2, 4, 6, 8]
    tokens = run.curve("source/many/tokens") + run.curve("source/few/tokens")
    assert list(tokens) == list(run.curve("tokens"))


def test_mistakes_are_refused_before_training(tmp_path, validating):
    message = refused(tmp_path / "run", *validating, "validation.metric=loss/flaw")
    assert "Did you mean 'loss/flow'" in message
    bad = write_tar(tmp_path / "bad.tar", {"bad.txt": "no picture"})
    assert "every validation sample" in refused(
        tmp_path / "run", *validating, f"validation.sources=[{bad}]"
    )
    assert "validation.sources: nothing" in refused(
        tmp_path / "run", "validation.sources=[nowhere]"
    )
