"""The example of docs/how-to/add-a-family.md."""

import re

import numpy as np
import pytest
from PIL import Image

from ds_train.data.sources.builtin.scenes import BACKGROUNDS, COLORS
from tests.helpers import ROOT, build_family, sample, train

RECIPE = ROOT / "examples/painter.yaml"


def test_the_painter_is_short_and_uses_only_the_public_module():
    source = RECIPE.with_suffix(".py").read_text()
    assert len(source.splitlines()) < 100
    assert set(re.findall(r"ds_train[\w.]*", source)) == {"ds_train.family"}


@pytest.mark.timeout(200)
def test_the_painter_learns_the_scenes(tmp_path):
    run = train(tmp_path / "run", "train.steps=80", "sample.prompts=[]", recipe=RECIPE)
    asked = [("red", "white"), ("blue", "black")]
    prompts = [f"a {color} square on {background}" for color, background in asked]
    sample(run.path, prompts, None, tmp_path / "out", None, ["paint.size=40"])
    for number, (color, background) in enumerate(asked):
        pixels = np.asarray(Image.open(tmp_path / f"out/{number:04d}.png"))
        assert pixels.shape == (40, 40, 3)
        np.testing.assert_allclose(pixels[20, 20], COLORS[color], atol=50)
        np.testing.assert_allclose(pixels[2, 2], BACKGROUNDS[background], atol=50)


def test_the_painter_runs_every_weight_for_a_rank_without_samples():
    family = build_family(recipe=RECIPE)
    model, batch = family.build_model(), family.collate([])
    family.losses(model, batch).sums["colour"].backward()
    assert family.counts(batch) == {"colour": 0}
    assert all(weight.grad is not None and not weight.grad.any() for weight in model.parameters())
