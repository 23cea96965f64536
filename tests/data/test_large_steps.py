"""Steps for many ranks: full, even, and the same whether costed together or one by one."""

import itertools

import numpy as np
import pytest
from ds_train.data.generators import Generators

from benchmarks.planner import evenness, family_for, steps_of, write_sources
from ds_train.data.dataset import open_sources
from ds_train.data.planner import Planner
from tests.families.unified.helpers import small_family, write_mixture
from tests.helpers import build_family, build_planner


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return write_sources(tmp_path_factory.mktemp("indexes"), num_shards=3, shard_size=400)


def test_the_published_mix_fills_its_budget_evenly_on_64_ranks(sources):
    family = family_for(64)
    figures = evenness(family, list(itertools.islice(steps_of(family, sources, 64), 10)))
    assert figures["fill"] >= 0.97 and figures["rounds"] == 1
    assert figures["slowest rank over the mean"] <= 0.03


@pytest.mark.parametrize("prefix", [(), (3, 0, 1, 0), (3, 2**70 + 5, 2, 9)])
def test_generators_side_by_side_draw_as_numpys_do(prefix):
    ends, chooser = np.array([0, 1, 7, 2**32 - 1, *range(100, 130)]), np.random.default_rng(0)
    ours, stock = Generators(prefix, ends), [np.random.default_rng((*prefix, n)) for n in ends]
    for limit in [1, 2, 3, 1000, 3 * 2**29] * 4:  # the last rejects a quarter of its draws
        first, second = (np.flatnonzero(chooser.random(len(ends)) < 0.7) for _ in range(2))
        assert ours.integers(first, limit).tolist() == [stock[n].integers(limit) for n in first]
        assert ours.random(second).tolist() == [stock[n].random() for n in second]


def assert_the_same_together(family, sources):
    def planned(together):
        planner = Planner(family.recipe, sources, family.cost, together)
        plans = list(itertools.islice(planner.steps(planner.start), 3))
        return [
            (list(p.visits), p.costs, [cost.tiles for cost in p.costs], p.skipped, p.cursors)
            for p in plans
        ]

    answers = []

    def together(visits):
        answers.extend(costs := family.costs_together(visits))
        return costs

    assert planned(together) == planned(None)
    assert sum(map(bool, answers)) > len(answers) / 4


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("bagel", ["run.seed=5", "images.latents.max_pixels=300000", "images.vit.max_side=500"]),
        ("bagel", ["chat={max_tokens: 6000, too_long: cut}"]),
        ("bagel", ["chat={max_tokens: 6000, too_long: skip}"]),
        *(("llada_o", [f"text={{layout: {each}, fill: 4}}"]) for each in ("plain", "sft")),
        *(("llada_o", [f"text.layout={each}"]) for each in ("ada_len", "ada_len_split")),
    ],
)
def test_costing_together_changes_no_step(sources, name, settings):
    published = "images={latents: {max_side: 256, min_side: 128}, vit: {max_side: 400}}"
    sizes = [published, "train.batch_size=400", "chat.max_tokens=30000", "data.shuffle_shards=2"]
    paths = "data.sources=[{path: a, mandatory: 2}, b, c]"
    family = build_family(*sizes, paths, *settings, recipe=f"{name}/tiny")
    assert_the_same_together(family, sources)


def test_costing_together_passes_over_held_out_samples():
    family = small_family("bagel", "train.batch_size=100")
    assert_the_same_together(family, open_sources(family.recipe.data, measurer=family))


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("bagel", "run.seed=0"),
        *(("llada_o", f"text.layout={each}") for each in ("sft", "ada_len_split")),
    ],
)
def test_the_planned_work_counts_the_pairs_that_the_pack_sees(tmp_path, name, setting):
    family = small_family(name, write_mixture(tmp_path), setting, "train.batch_size=60")
    planner = build_planner(family)
    plan = next(planner.steps(planner.start))
    for visit, cost in zip(plan.visits, plan.costs, strict=True):
        batch = family.collate([family.encode(visit.read())])
        # Which of an answer's tokens are masked is drawn later, so planning scores them all.
        pieces = family.outliner.outline(visit, visit.rng())
        outputs = sum(each.answer.length for each in pieces if getattr(each, "answer", None))
        unscored = family.decoder.flops(0, 0, outputs - len(batch.stream.outputs))
        assert cost.work == pytest.approx(family.flops(batch) + unscored, rel=1e-9)
