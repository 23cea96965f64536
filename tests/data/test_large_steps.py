"""Steps for many ranks are full and even."""

import itertools

import pytest

from benchmarks.data.planner import evenness, family_for, steps_of, write_sources
from tests.families.unified.helpers import small_family, write_mixture
from tests.helpers import build_planner


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return write_sources(tmp_path_factory.mktemp("indexes"), num_shards=3, shard_size=400)


def test_the_published_mix_fills_its_budget_evenly_on_64_ranks(sources):
    family = family_for(64)
    figures = evenness(family, list(itertools.islice(steps_of(family, sources, 64), 10)))
    assert figures["fill"] >= 0.97 and figures["accumulation steps"] == 1
    assert figures["slowest rank over the mean"] <= 0.03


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
        pieces = family.planner.plan(visit, visit.rng())
        outputs = sum(each.answer.length for each in pieces if getattr(each, "answer", None))
        unscored = family.decoder.flops(0, 0, outputs - len(batch.stream.outputs))
        assert cost.work == pytest.approx(family.flops(batch) + unscored, rel=1e-9)
