"""LLaDA-o's complementary masks."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ds_train.errors import UserError
from ds_train.families.unified.data.segments import Text
from tests.families.unified.helpers import small_family, uncached_logits
from tests.helpers import build_planner
from tests.text_helpers import source, starting_model, write_conversations

ON = "diffusion.complementary=true"


@pytest.mark.parametrize("layout", ["plain", "sft", "ada_len"])
@torch.no_grad()
def test_each_token_is_scored_once_and_neither_copy_sees_the_other(tmp_path, layout):
    write_conversations(tmp_path, 6, with_images=True)
    own = [source(tmp_path / "talk.jsonl"), f"text.layout={layout}", "train.batch_size=6"]
    family, usual = small_family("llada_o", *own, ON), small_family("llada_o", *own)
    model, plan = starting_model(family, scale=5), next(build_planner(family).steps((0,)))
    assert plan.visits
    for visit, cost in zip(plan.visits, plan.costs, strict=True):
        segments = family.encode(visit.read())
        assert sum(family.packer.extent(each).length for each in segments) == cost.tokens
        *before, inverse, masked = segments
        assert sorted([*inverse.loss_at, *masked.loss_at]) == list(range(1, len(masked.ids)))
        assert (inverse.ids[inverse.loss_at] == family.vocabulary.mask).all()
        np.testing.assert_array_equal(inverse.labels, masked.ids[inverse.loss_at])

        # Each scores as it would in the place of the usual one.
        def last_logits(*last, before=before):
            quiet = [Text(s.ids, s.mode) if isinstance(s, Text) else s for s in before]
            return uncached_logits(family, model, [*quiet, *last])

        apart = torch.cat([last_logits(replace(inverse, mode=masked.mode)), last_logits(masked)])
        torch.testing.assert_close(last_logits(inverse, masked), apart, atol=1e-4, rtol=0)
        np.testing.assert_array_equal(masked.ids, usual.encode(visit.read())[-1].ids)


@pytest.mark.parametrize("key", ["text.merge_segments=true", "text.layout=ada_len_split"])
def test_layouts_that_would_show_the_other_copy_are_refused(key):
    with pytest.raises(UserError, match=r"diffusion\.complementary needs"):
        small_family("llada_o", ON, key)
