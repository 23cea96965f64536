"""BAGEL's think mode: a plan is learned, and written, between the prompt and the image."""

import numpy as np
import pytest
import torch

from ds_train.errors import UserError
from ds_train.families.unified.data.documents import PLANNING_PROMPT
from ds_train.families.unified.data.segments import Latents, Text
from ds_train.family import Prompt
from tests.families.unified.helpers import small_family
from tests.families.unified.test_sampling import lively
from tests.helpers import image_bytes
from tests.text_helpers import first_epoch, source, write_jsonl


def test_sampling_shows_the_model_what_training_did(tmp_path):
    (tmp_path / "a.png").write_bytes(image_bytes((12, 12)))
    records = [{"image": "a.png", "text": "a cat", "plan": "Fur."}, {"image": "a.png", "text": "b"}]
    data = source(write_jsonl(tmp_path / "a.jsonl", records), task="think")
    family = small_family("bagel", data, "dropout.text=0", "sample.think=true")
    encoded, skipped = first_epoch(family)
    system, prompt, plan, image = encoded["line 1"]
    assert "no text under 'plan'" in skipped["line 2"] and isinstance(image, Latents)
    assert [len(each.loss_at) > 0 for each in (system, prompt, plan)] == [False, False, True]
    assert family.vocabulary.decode(system.ids) == PLANNING_PROMPT
    given, _ = family.prompter.image_request(Prompt("a cat"), 0)
    given.append(family.maker.prompt("<think>\nFur.\n</think>"))
    assert all(isinstance(each, Text) for each in given)
    assert [each.ids.tolist() for each in given] == [s.ids.tolist() for s in (system, prompt, plan)]


@torch.no_grad()
def test_the_image_follows_the_plan():
    outputs = []
    for length in (2, 5):
        family, model = lively("bagel", f"sample={{think: true, think_tokens: {length}, steps: 2}}")
        outputs += family.generate(model, [Prompt("a cat")])
    short, long = outputs
    assert len(short["plan"]) < len(long["plan"])
    assert np.abs(np.asarray(short["image"], int) - np.asarray(long["image"])).max() > 1


def test_llada_o_has_none():
    with pytest.raises(UserError, match="no think mode"):
        small_family("llada_o", "sample.think=true")
