"""The draws made for a sample: their rates, and that planning knows their lengths."""

import itertools
from collections import Counter

import numpy as np
import pytest

from ds_train.families.unified.data.planning import PlannedLatents, PlannedPatches, PlannedText
from ds_train.families.unified.data.sizing import Sizer
from ds_train.families.unified.recipe import Limits
from tests.families.unified.helpers import small_family, small_teacher, write_mixture
from tests.helpers import build_planner

DRAWS = 4000


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return write_mixture(tmp_path_factory.mktemp("mixture"))


def visits_of(family, count):
    planner = build_planner(family)
    visits = (visit for plan in planner.steps(planner.start) for visit in plan.visits)
    return list(itertools.islice(visits, count))


@pytest.mark.parametrize("layout", ["plain", "sft", "ada_len", "ada_len_split"])
@pytest.mark.parametrize("limit", [40, 1000])
def test_the_planned_length_is_the_packed_one(tmp_path, mixture, layout, limit):
    settings = [f"text.layout={layout}", f"chat={{max_tokens: {limit}, too_long: cut}}"]
    settings.append(f"alignment={{teacher: {small_teacher(tmp_path)}, reg_weight: 1}}")
    family = small_family("llada_o", mixture, *settings)
    for visit in visits_of(family, 80):
        batch = family.collate([family.encode(visit.read())])
        assert len(batch.stream.positions) == family.cost(visit).tokens <= limit
        assert any(family.counts(batch).values())


def test_conditions_are_dropped_at_their_rates_but_never_in_conversations(mixture):
    family = small_family("bagel", mixture, "dropout={text: 0.1, vit: 0.3, latents: 0.6}")
    kept, sizes = Counter(), {}
    for visit in visits_of(family, DRAWS):
        pieces, task = family.planner.plan(visit, visit.rng()), family.cost(visit).group
        if task == "answer":
            assert sizes.setdefault(visit.key, len(pieces)) == len(pieces)
        elif task != "text":
            kept.update(p.is_target if isinstance(p, PlannedLatents) else type(p) for p in pieces)
            kept["conditions"] += sum(
                isinstance(p, PlannedLatents) and p.is_target for p in pieces
            ) * (task == "edit")
    assert kept[PlannedText] / kept[True] == pytest.approx(0.9, abs=0.03)
    assert kept[PlannedPatches] / kept["conditions"] == pytest.approx(0.7, abs=0.05)
    assert kept[False] / kept["conditions"] == pytest.approx(0.4, abs=0.05)


def shapes_of(layout, length, turn=1, turns=1):
    answers = small_family("llada_o", f"text={{layout: {layout}, fill: 1}}").planner.answers
    rng = np.random.default_rng(0)
    return [answers.shape(length, turn, turns, rng) for _ in range(DRAWS)]


def test_ada_len_pads_a_tenth_and_cuts_a_tenth_of_long_answers():
    lengths = np.array([shape.length for shape in shapes_of("ada_len", 20)])
    assert set(lengths) == set(range(1, 41))
    assert [(lengths > 20).mean(), (lengths < 20).mean()] == pytest.approx([0.1, 0.1], abs=0.02)
    assert min(shape.length for shape in shapes_of("ada_len", 16)) == 16


@pytest.mark.parametrize(
    ("length", "total", "chunks"),
    [(4, 6, [1]), (15, 24, [1]), (47, 48, [1, 2]), (48, 64, [1, 2, 4]), (999, 1024, [2, 4, 8])],
)
def test_ada_len_split_fills_to_a_round_total(length, total, chunks):
    split = [shape for shape in shapes_of("ada_len_split", length) if shape.length != length]
    if total != length + 1:
        assert len(split) / DRAWS == pytest.approx(0.2, abs=0.02)
        assert {shape.length for shape in split} == {total - 1}
    counts = Counter(shape.chunks for shape in split or shapes_of("ada_len_split", length))
    assert [count for count, _ in counts.most_common(3)] == chunks


def test_a_fill_hides_the_length_of_short_answers():
    answers = small_family("llada_o", "text.fill=16").planner.answers
    shapes = [answers.shape(length, 1, 1, np.random.default_rng(0)) for length in (1, 15, 16)]
    assert [shape.length for shape in shapes] == [15, 15, 31]


def test_sft_pads_sometimes_and_copies_answers_that_later_turns_see():
    alone, first, last = (shapes_of("sft", 30, *turn) for turn in [(1, 1), (1, 2), (2, 2)])
    padded = [np.mean([shape.length > 30 for shape in shapes]) for shapes in (alone, first)]
    assert padded == pytest.approx([0.15, 0.1], abs=0.02)
    assert [{s.copy_length for s in shapes} for shapes in (alone, first, last)] == [{0}, {31}, {0}]


@pytest.mark.parametrize(
    ("reduction", "weight"), [("none", 1), ("token", 2), ("square", 0.5), ("sample", 0.125)]
)
def test_masks_and_their_weights(reduction, weight):
    family = small_family("llada_o", f"text={{reduction: {reduction}, mask_last: true, fill: 1}}")
    answers, vocabulary, rng = family.planner.answers, family.vocabulary, np.random.default_rng(0)
    assert answers.weight(16, 0.5) == weight
    for _ in range(20):
        (text,) = answers.segments(np.arange(3), answers.shape(4, 1, 1, rng), rng)
        assert text.ids[0] == vocabulary.start and text.labels[-1] == vocabulary.end
        assert text.loss_at.tolist() == np.flatnonzero(text.ids == vocabulary.mask).tolist()
        assert text.labels[:-1].tolist() == (text.loss_at[:-1] - 1).tolist()


@pytest.mark.parametrize(
    ("size", "pictures", "expected"),
    [
        ((4000, 3000), 1, (1024, 768)),
        ((100, 100), 1, (512, 512)),
        ((700, 600), 1, (704, 608)),
        ((2000, 100), 1, (1024, 48)),
        ((5000, 1), 1, (1024, 16)),
        ((1024, 1024), 4, (672, 672)),  # the sides shrink by the root of the areas' ratio
    ],
)
def test_published_sizes(size, pictures, expected):
    rows, columns = Sizer("", Limits(), 16).grid(size, pictures)
    assert (16 * columns, 16 * rows) == expected
