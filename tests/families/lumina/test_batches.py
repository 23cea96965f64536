import json
from collections import Counter

import numpy as np
import pytest

from ds_train.data.records.buckets import nearest_bucket
from ds_train.data.records.parsing import Member
from ds_train.data.samples import Sample, Visit
from ds_train.families import load_recipe
from ds_train.families.lumina.data import BatchMaker
from tests.helpers import image_bytes

OPENING = "You are an assistant designed to generate high-quality images "
PICTURE = image_bytes((8, 8), "BMP")


def draw_examples(count, *overrides, **record):
    """Their text is left as a string."""
    maker = BatchMaker(load_recipe("lumina/tiny", overrides), tokenize=str)
    files = {"bmp": PICTURE, "json": json.dumps(record or {"caption": "a"}).encode()}
    members = {"bmp": Member(0, 0, 8, 8), "json": Member(0, 0, 0, 0)}
    (source,) = maker.recipe.data.sources
    visits = (Visit(None, 0, "", members, n, (n,), settings=source) for n in range(count))
    return [maker.encode(Sample(visit, files)) for visit in visits]


@pytest.mark.parametrize(
    ("system_prompt", "record", "text"),
    [
        ("auto", {"prompt": "cat"}, OPENING + "based on user prompts. <Prompt Start> cat"),
        ("auto", {"prompt": None}, OPENING + "based on user prompts. <Prompt Start> "),
        (
            "auto",
            {"super_high_quality_caption": "cat"},
            OPENING + "with the highest degree of image-text alignment based on textual prompts."
            " <Prompt Start> cat",
        ),
        ("none", {"prompt": "cat"}, "cat"),
        ("Draw well.", {"prompt": "cat"}, "Draw well. <Prompt Start> cat"),
    ],
)
def test_system_prompts(system_prompt, record, text):
    settings = f"captions={{system_prompt: {system_prompt}, dropout: 0}}"
    assert draw_examples(1, settings, **record)[0].text == text


def test_captions_are_chosen_evenly_and_dropout_removes_the_system_prompt_too():
    settings = "captions={system_prompt: Draw well., dropout: 0.2}"
    texts = Counter(example.text for example in draw_examples(1000, settings, captions=["a", "b"]))
    expected = {"": 200, "Draw well. <Prompt Start> a": 400, "Draw well. <Prompt Start> b": 400}
    assert texts == pytest.approx(expected, abs=45)


def times(count, flow, resolutions):
    overrides = [f"flow={{pooled_weight: 1, {flow}}}", f"data.resolutions={resolutions}"]
    return np.array([[view.t for view in e.views] for e in draw_examples(count, *overrides)])


def test_each_resolution_has_its_own_shift():
    halfway = "timesteps: uniform, uniform_range: [0.5, 0.5]"
    resolutions = "[256, {size: 16, shift: 3}]"  # 256 px are 4,096 patches of 4 px
    shifts = 1 / times(2, halfway, resolutions) - 1
    np.testing.assert_allclose(shifts, [[3.158, 3.158], [3, 3]], atol=1e-3)
    shifts = 1 / times(1, f"{halfway}, pooled_shift: own", resolutions) - 1
    np.testing.assert_allclose(shifts, [[3.158, 1.649]], atol=1e-3)


def test_time_distributions():
    unshifted = "[{size: 16, shift: 1}]"
    t = times(1000, "timesteps: uniform, uniform_range: [0.2, 0.6]", unshifted)
    assert (t.min(), t.mean(), t.max()) == pytest.approx((0.2, 0.4, 0.6), abs=0.01)
    t = times(1000, "timesteps: lognorm", unshifted)
    logits = np.log(t / (1 - t))
    assert (logits.mean(), logits.std()) == pytest.approx((0, 1), abs=0.06)
    assert abs(np.corrcoef(logits.T)[0, 1]) < 0.1, "the pooled image has a time of its own"


def test_the_published_buckets():
    overrides = ["data.sources=[{path: unused}]", "data.resolutions=[256, 512, 1024]"]
    recipe = load_recipe("lumina/finetune", overrides)
    tables = [recipe.buckets(resolution) for resolution in recipe.data.resolutions]
    assert list(map(len, tables)) == [15, 27, 51]
    assert nearest_bucket((640, 480), tables[2]) == (1168, 896)
    assert nearest_bucket((800, 1200), tables[2]) == (832, 1232)
    assert recipe.sample_size() == (1024, 1024)
