import math

import numpy as np
import pytest
import torch

from ds_train.families.llada2.generate import unmasking_of
from ds_train.generation.block_diffusion import decode_blocks, denoiser
from ds_train.generation.decoder_passes import serve_tokens
from ds_train.generation.sampling import sample_tokens
from ds_train.objectives.masked_diffusion import Diffusion, Noised, sample_edited, sample_mask
from ds_train.recipe.family_schema import BlockSampleSection, TextSampleSection
from tests.helpers import build_family, decoded
from tests.text_helpers import starting_model

MASK = 200


@pytest.fixture(scope="module")
def model():
    return starting_model(build_family(recipe="llada2/tiny"), scale=5).requires_grad_(False)


def random_sample(rng):
    length = int(rng.integers(2, 40))
    prompt_length = int(rng.integers(1, length))
    masked, _ = sample_mask(np.arange(length) >= prompt_length, (0.3, 1), rng)
    masked[-1] = True
    return Noised(rng.integers(0, MASK, length), masked, prompt_length)


def logits_by_sample(model, diffusion, samples):
    logits = model(diffusion.pack(samples)._replace(targets=None))
    return logits.split([int(sample.masked.sum()) for sample in samples])


@pytest.mark.parametrize("seed", range(12))
def test_changing_one_sample_changes_no_others_logits(model, seed):
    rng = np.random.default_rng(seed)
    diffusion = Diffusion(MASK, [None, 1, 4, 7][seed % 4], shift=seed % 3 == 0)
    samples = [random_sample(rng) for _ in range(5)]
    before = logits_by_sample(model, diffusion, samples)
    samples[2] = random_sample(rng)
    after = logits_by_sample(model, diffusion, samples)
    for number in (0, 1, 3, 4):
        (alone,) = logits_by_sample(model, diffusion, [samples[number]])
        torch.testing.assert_close(after[number], before[number], atol=1e-5, rtol=0)
        torch.testing.assert_close(after[number], alone, atol=1e-5, rtol=0)


@pytest.mark.parametrize("seed", range(16))
def test_no_noisy_position_sees_its_own_answer(model, seed):
    """Through all the layers, the gradient of an output reaches no row that holds its target."""
    rng = np.random.default_rng(seed)
    diffusion = Diffusion(MASK, [None, 1, 4, 7][seed % 4], shift=seed // 4 % 2)
    sample = random_sample(rng)
    sample = sample._replace(ids=rng.permutation(MASK)[: len(sample.ids)])  # each id in one place
    inverse = (np.arange(len(sample.ids)) >= sample.prompt_length) & ~sample.masked
    pack = diffusion.pack([sample._replace(complement=inverse if seed % 3 else None)])
    embeddings = model.embed_tokens(pack.ids).requires_grad_()
    loss = model(pack, (torch.arange(len(pack.ids)), embeddings)).loss
    for output, target in enumerate(pack.targets.tolist()):
        (gradient,) = torch.autograd.grad(loss[output], embeddings, retain_graph=True)
        seen = pack.ids[gradient.any(dim=1)].tolist()
        assert target not in seen and sample.ids[0] in seen


@pytest.mark.parametrize("seed", range(16))
def test_copies_share_the_clean_one_and_see_nothing_of_each_other(model, seed):
    rng = np.random.default_rng(seed)
    diffusion = Diffusion(MASK, [None, 1, 4, 7][seed % 4], shift=seed // 4 % 2)
    sample = random_sample(rng)
    maskable = np.arange(len(sample.ids)) >= sample.prompt_length
    draft = sample_edited(sample.ids, maskable, (0.2, 0.5), MASK, MASK + 9, rng)
    both = sample._replace(complement=maskable & ~sample.masked)
    assert diffusion.pack([both]).targets.sort()[0].tolist() == sorted(sample.ids[maskable])

    nothing = np.zeros_like(maskable)
    apart = [sample, sample._replace(masked=both.complement)]
    apart.append(sample._replace(masked=nothing, edited=draft))
    pack = diffusion.pack([both._replace(edited=draft)])
    torch.testing.assert_close(model(pack).loss, model(diffusion.pack(apart)).loss)
    clean, noisy = diffusion.halves(len(sample.ids), sample.prompt_length)
    assert len(pack.ids) == len(clean) + 3 * len(noisy)


def test_a_draft_spares_the_prompt_and_is_scored_where_it_is_visible():
    rng, ids, maskable = np.random.default_rng(0), np.arange(100), np.arange(100) >= 20
    drafts = [sample_edited(ids, maskable, (0.1, 0.3), 150, 160, rng) for _ in range(400)]
    for draft, scored in drafts:
        assert (draft[:20] == ids[:20]).all() and (scored == maskable & (draft != 150)).all()
    wrong = np.concatenate([(draft != ids)[scored] for draft, scored in drafts])
    assert wrong.mean() == pytest.approx(0.2, abs=0.01)
    assert np.mean([150 not in draft for draft, _ in drafts]) == pytest.approx(0.5, abs=0.07)
    assert max(draft.max() for draft, _ in drafts) == 159


def test_masks_follow_the_noise_range_and_spare_the_prompt():
    rng, maskable = np.random.default_rng(0), np.arange(1100) >= 100
    masks = np.array([sample_mask(maskable, (0.3, 0.8), rng)[0] for _ in range(300)])
    rates = masks[:, 100:].mean(axis=1)
    assert not masks[:, :100].any()
    assert 0.25 < rates.min() < 0.35 and 0.75 < rates.max() < 0.85


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("block_size", [None, 4])
@pytest.mark.parametrize("prompt_length", [2, 4, 7])
def test_decoding_gets_the_logits_of_training(model, shift, block_size, prompt_length):
    """One token per pass, against a decoder that runs a whole training pack each time."""
    diffusion, length = Diffusion(MASK, block_size, shift), math.ceil((prompt_length + 9) / 4) * 4
    ids = np.concatenate([np.arange(prompt_length), np.full(length - prompt_length, MASK)])
    for start in range(0, length, 4):
        while (ids[start : start + 4] == MASK).any():
            places = np.flatnonzero(ids == MASK)
            (logits,) = logits_by_sample(model, diffusion, [Noised(ids, ids == MASK, 0)])
            logits[:, MASK] = -math.inf
            confidence, tokens = logits[places < start + 4].softmax(dim=1).max(dim=1)
            ids[places[confidence.argmax()]] = tokens[confidence.argmax()]

    settings, sizes = BlockSampleSection(max_tokens=9, threshold=1), []

    def predict(pack):
        sizes.append(len(pack.ids))
        return model(pack)

    written = write_blocks(predict, diffusion, 4, range(prompt_length), (), settings)
    assert written == ids[prompt_length:][:9].tolist()
    assert max(sizes[1:]) == (8 if block_size else length), "finished blocks are not run again"


def write_blocks(predict, diffusion, size, prompt, end_ids, settings):
    unmasking = unmasking_of(diffusion.mask_id, size, settings)
    decoding = decode_blocks(denoiser(diffusion), prompt, end_ids, unmasking, settings, 0)
    return decoded(decoding, lambda requests: serve_tokens(predict, requests, torch.device("cpu")))


def scripted(answer, confidences, passes):
    def predict(pack):
        passes.append((pack.ids != MASK).tolist())
        places = pack.positions[pack.rows]
        chances = torch.tensor(confidences)[places, None]
        return (
            ((1 - chances) / MASK)
            .repeat(1, MASK + 1)
            .scatter(1, torch.tensor(answer)[places, None], chances)
            .log()
        )

    return predict


def test_each_pass_commits_the_confident_tokens_or_its_quota():
    passes, settings = [], BlockSampleSection(max_tokens=7, steps=3, threshold=0.9)
    confidences = [0.5, 0.99, 0.95, 0.2, 0.96, 0.97, 0.3, 0.4]
    predict = scripted(list(range(8)), confidences, passes)
    assert write_blocks(predict, Diffusion(MASK, 8), 8, [0], (), settings) == list(range(1, 8))
    # Four pass the threshold, more than the quota of three; the next quota of three is the rest.
    assert [sum(committed) for committed in passes] == [1, 5]


def test_decoding_stops_once_everything_before_an_end_token_is_settled():
    passes, settings = [], BlockSampleSection(max_tokens=7, threshold=1)
    predict = scripted([0, 1, 9, 3, 4, 5, 6, 7], [0.5, 0.8, 0.9, 0.1, 0.1, 0.1, 0.1, 0.1], passes)
    assert write_blocks(predict, Diffusion(MASK, 4), 4, [0], {9}, settings) == [1]
    assert len(passes) == 2


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"temperature": 0}, {1: 0.5}),
        ({"temperature": 1}, {0: 0.2, 1: 0.5, 2: 0.3}),
        ({"temperature": 1, "top_k": 2}, {1: 0.625, 2: 0.375}),
        ({"temperature": 1, "top_p": 0.6}, {1: 0.625, 2: 0.375}),
        ({"temperature": 0.5, "top_p": 0.6}, {1: 1.0}),
    ],
)
def test_proposals_and_their_confidence(settings, expected):
    logits = torch.tensor([[0.2, 0.5, 0.3]]).log().repeat(200, 1)
    tokens, confidence = sample_tokens(logits, TextSampleSection(**settings), torch.Generator())
    assert dict(zip(tokens.tolist(), confidence.tolist(), strict=True)) == pytest.approx(expected)
