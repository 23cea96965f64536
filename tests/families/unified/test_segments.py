"""Masks, positions and the pack, against the published rule written out in full."""

import numpy as np
import pytest
import torch

from ds_train.families.unified.data.packing import table_rows
from ds_train.families.unified.data.segments import Extent, Text, arrange
from ds_train.nn.attention.patterns import Visibility, count_pairs, is_visible
from tests.families.unified.helpers import small_family, write_mixture
from tests.nn.test_attention import assert_equals_mask
from tests.text_helpers import first_epoch, starting_model


def random_extents(rng, lengths):
    kinds = [("causal", True), ("full", True), ("noise", True), ("full", False), ("noise", False)]
    chosen = rng.integers(len(kinds), size=rng.integers(1, 7))
    return [Extent(int(rng.choice(lengths)), *kinds[kind]) for kind in chosen]


def published_mask(extents):
    segment = np.arange(len(extents)).repeat([extent.length for extent in extents])
    mode, index = np.array([extent.mode for extent in extents])[segment], np.arange(len(segment))
    same = segment[:, None] == segment
    allowed = (index <= index[:, None]) | (same & (mode != "causal"))
    return torch.from_numpy(allowed & ((mode != "noise") | same))


@pytest.mark.parametrize("seed", range(40))
def test_two_runs_of_keys_hold_the_published_mask(seed):
    order, _, spans = arrange(extents := random_extents(np.random.default_rng(seed), [1, 2, 5]))
    assert sorted(order) == list(range(len(order)))
    ours = is_visible(torch.from_numpy(spans), torch.arange(len(spans)))
    assert torch.equal(ours, published_mask(extents)[order][:, order])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(5))
def test_long_segments_attend_as_under_a_dense_mask(seed, device):
    rng = np.random.default_rng(seed)
    samples = [random_extents(rng, [3, 40, 256, 300]) for _ in range(2)]
    arranged = [arrange(extents) for extents in samples]
    masks = [published_mask(s)[a.order][:, a.order] for s, a in zip(samples, arranged, strict=True)]
    layout = Visibility.of([each.spans for each in arranged])
    assert_equals_mask(layout, torch.block_diag(*masks), 8, device, atol=1e-4, rtol=1e-4)


def test_a_full_pack_reads_its_visible_pairs_and_masks_few():
    text, latents, vit = Extent(60, "causal", True), Extent(4098, "full", False), 1371
    edit = [latents, Extent(vit, "full", False), text, latents._replace(mode="noise")]
    samples = [edit, edit, *[[text, latents._replace(mode="noise")]] * 3]
    layout = Visibility.of([arrange(extents).spans for extents in samples])
    tiles = [tile for group in layout.groups for tile in group.tiles]
    pairs = np.array([tile.length * sum(b - a for a, b in tile.keys) for tile in tiles])
    assert len(layout.spans) > 31_000 and pairs.sum() < 1.01 * count_pairs(layout.spans)
    assert pairs[[tile.needs_mask for tile in tiles]].sum() < 0.01 * pairs.sum()


def test_a_dropped_image_keeps_its_position():
    gap, text = Extent(0, "full", False), Extent(2, "causal", True)
    assert arrange([text, gap, text]).positions.tolist() == [0, 1, 3, 4]


def test_table_rows():
    assert table_rows((2, 3), 10, False).tolist() == [0, 1, 2, 10, 11, 12]
    assert table_rows((2, 3), 10, True).tolist() == [0, 3, 6, 50, 53, 56]


@pytest.mark.parametrize("name", ["bagel", "llada_o"])
def test_no_sample_is_changed_by_its_pack_mates(tmp_path, name):
    family = small_family(name, write_mixture(tmp_path))
    model, samples = starting_model(family, scale=10), list(first_epoch(family)[0].values())
    torch.nn.init.normal_(model.llm2vae.weight)

    def per_sample(some):
        return family.losses(model, family.prepare(family.collate(some))).per_sample

    together, alone = per_sample(samples), [per_sample([sample]) for sample in samples]
    for term, values in together.items():
        expected = torch.cat([each[term] for each in alone], dim=1)
        torch.testing.assert_close(values, expected, rtol=1e-4, atol=1e-4)


def test_merging_opens_samples_without_latents_alone(tmp_path):
    family = small_family("llada_o", write_mixture(tmp_path), "text.merge_segments=true")
    for sample in first_epoch(family)[0].values():
        stream = (batch := family.collate([sample])).stream
        is_open = count_pairs(stream.visibility.spans) == len(stream.positions) ** 2
        assert is_open == (not len(batch.images.t)) or len(sample) == 1


@pytest.mark.parametrize("layout", ["sft", "ada_len_split"])
def test_no_masked_token_sees_its_label(layout):
    """Its loss has no gradient in the embedding of any token that stands where it is masked."""
    family = small_family("llada_o", f"text.layout={layout}")
    answers, model = family.planner.answers, starting_model(family, scale=10)
    for seed in range(10):
        rng, ids = np.random.default_rng(seed), np.arange(100, 140)
        first = answers.segments(ids, answers.shape(41, 1, 2, rng), rng)
        batch = family.collate([[*first, Text(np.arange(5), "full")]])
        loss = family.losses(model, family.prepare(batch)).sums["text"]
        (gradient,) = torch.autograd.grad(loss, model.language_model.model.embed_tokens.weight)
        labels = batch.stream.labels[batch.stream.labels < 140]
        assert gradient.any() and not gradient[labels].any()
