"""The ELBO, against every order of unmasking under training's own attention."""

import itertools

import numpy as np
import pytest
import torch

from ds_train.families.llada2.likelihood import likelihood
from ds_train.objectives.masked_diffusion import Noised
from tests.families.test_text_promises import SETTINGS
from tests.helpers import build_family
from tests.text_helpers import starting_model

VARIANTS = ["labels: same", "labels: shifted", "attention: full"]


@pytest.fixture(scope="module", params=VARIANTS)
def scored(request):
    overrides = [*SETTINGS["llada2"], f"diffusion={{block_size: 3, {request.param}}}"]
    family = build_family(*overrides, recipe="llada2/tiny")
    model = starting_model(family, scale=8).requires_grad_(False)

    def score(context, continuation):
        decoding = likelihood(context, continuation, family.diffusion, 240, 0)
        return next(family.run(model, [decoding]))

    def log_probabilities(ids, masked, context_length):
        mask = np.isin(np.arange(len(ids)), masked)
        pack = family.diffusion.pack([Noised(np.array(ids), mask, context_length)])
        logits = model(pack._replace(targets=None))[:, : family.chat.num_tokens]
        logits[:, family.diffusion.mask_id] = -torch.inf
        return dict(zip(sorted(masked), logits.log_softmax(1), strict=True))

    return family.diffusion, score, log_probabilities


@pytest.mark.parametrize("context", [[5, 6], [5, 6, 7]])
def test_it_is_the_mean_over_all_orders(scored, context):
    diffusion, score, log_probabilities = scored
    ids = [*context, 8, 9, 10]
    size = diffusion.block_size or len(ids)
    padded, expected = ids + [diffusion.mask_id] * (-len(ids) % size), 0
    for _, block in itertools.groupby(range(len(context), len(ids)), lambda n: n // size):
        orders = list(itertools.permutations(block))
        for order in orders:
            for n, place in enumerate(order):
                scores = log_probabilities(padded, order[n:], len(context))
                expected += scores[place][ids[place]].item() / len(orders)
    assert score(context, ids[len(context) :]).elbo == pytest.approx(expected, rel=0.02)


def test_one_token_has_its_exact_probability_and_is_greedy_if_likeliest(scored):
    _, score, log_probabilities = scored
    scores = log_probabilities([5, 6, 7], [2], 2)[2]
    for token, is_greedy in [(int(scores.argmax()), True), (int(scores.topk(2)[1][1]), False)]:
        assert score([5, 6], [token]) == (pytest.approx(scores[token].item(), abs=1e-4), is_greedy)
    assert score([5, 6], []) == (0, True)
