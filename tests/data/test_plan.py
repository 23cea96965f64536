import itertools
import random
from collections import Counter

import pytest

from ds_train.data.binpack import bin_pack
from ds_train.data.planner import whose_turn
from ds_train.data.samples import Cost
from ds_train.errors import UserError
from tests.helpers import (
    build_family,
    build_planner,
    image_bytes,
    write_image_shards,
    write_tar,
)


def planner_for(sources, *overrides):
    return build_planner(build_family(f"data.sources={sources}", *overrides))


def keys_of(plans):
    return [visit.key for plan in plans for visit in plan.visits]


def first_steps(planner, count, cursors=None):
    return list(itertools.islice(planner.steps(cursors or planner.start), count))


@pytest.mark.parametrize("seed", range(12))
def test_each_epoch_holds_every_sample_once_and_resumes_anywhere(tmp_path, seed):
    rng = random.Random(seed)
    sources, total = [], 0
    for name in "abc"[: rng.randint(1, 3)]:
        sizes = [rng.randint(1, 9) for _ in range(rng.randint(1, 6))]
        sources.append({"path": str(write_image_shards(tmp_path / name, sizes, name))})
        total += sum(sizes)
    batch = rng.choice([f"batch_size={rng.randint(1, 9)}", f"batch_tokens={rng.randint(50, 400)}"])
    overrides = ["train.epochs=3", f"train.{batch}", f"data.shuffle_shards={rng.randint(1, 4)}"]
    planner = planner_for(sources, *overrides)
    plans = list(planner.steps(planner.start))

    keys = keys_of(plans)
    assert len(keys) == 3 * total
    assert all(len(set(keys[epoch * total :][:total])) == total for epoch in range(3))
    assert len({visit.entropy for plan in plans for visit in plan.visits}) == 3 * total
    done = rng.randrange(len(plans))
    fresh = planner_for(sources, *overrides)
    assert list(fresh.steps(plans[done].cursors, done + 1)) == plans[done + 1 :]
    assert fresh.last_step(done + 1, plans[done].cursors) == len(plans)


def test_the_order_changes_with_the_epoch_and_the_seed(shards):
    sources = [{"path": str(shards)}]
    first, second = first_steps(planner_for(sources, "train.batch_size=50"), 2)
    other = first_steps(planner_for(sources, "train.batch_size=50", "run.seed=1"), 1)
    assert len({tuple(keys_of(plans)) for plans in ([first], [second], other)}) == 3
    assert len({visit.shard for visit in first.visits[:10]}) > 1


def test_every_batch_has_each_sources_and_each_resolutions_share(tmp_path, shards):
    few = write_image_shards(tmp_path, [3], prefix="few")
    sources = [{"path": str(shards)}, {"path": str(few), "weight": 3}]
    resolutions = "data.resolutions=[{size: 16, share: 3}, 32]"
    for plan in first_steps(planner_for(sources, "train.batch_size=16", resolutions), 10):
        mix = Counter((v.key[0], c.group) for v, c in zip(plan.visits, plan.costs, strict=True))
        assert mix == {("f", "16 px"): 9, ("f", "32 px"): 3, ("s", "16 px"): 3, ("s", "32 px"): 1}


def test_a_step_of_tokens_is_as_full_as_the_order_allows(shards):
    plans = first_steps(planner_for([{"path": str(shards)}], "train.batch_tokens=300"), 30)
    for plan, following in itertools.pairwise(plans):
        tokens = sum(cost.tokens for cost in plan.costs)
        assert tokens <= 300 < tokens + following.costs[0].tokens


def test_unusable_samples_are_named_and_cannot_stall_a_step(tmp_path):
    files = {"text.txt": "a", "bare.png": image_bytes(), "junk.png": b"x", "junk.txt": "a"}
    files |= {"big.png": image_bytes((20, 20)), "big.txt": "a"}
    sources = [{"path": str(write_tar(tmp_path / "0.tar", files))}]
    (plan,) = first_steps(planner_for(sources, "train.batch_tokens=99", "data.max_pixels=399"), 1)
    assert {skip.key: skip.reason for skip in plan.skipped} == {
        "text": "no image among its files (txt)",
        "bare": "no caption file (json, txt)",
        "junk": "its .png file is not a readable image",
        "big": "its 20x20 image is larger than data.max_pixels",
    }


@pytest.mark.parametrize("seed", range(20))
def test_turns_follow_the_weights(seed):
    rng = random.Random(seed)
    weights = [rng.choice([1, 2, 0.1, rng.uniform(0.01, 9)]) for _ in range(rng.randint(1, 6))]
    taken = [0] * len(weights)
    for turn in range(400):
        expected = min(range(len(weights)), key=lambda i: (taken[i] + 0.5) / weights[i])
        assert whose_turn(weights, turn) == expected
        taken[expected] += 1
    assert taken == pytest.approx([400 * weight / sum(weights) for weight in weights], abs=2)


@pytest.mark.parametrize("seed", range(60))
def test_dealing_keeps_every_sample_within_the_budget(seed):
    rng = random.Random(seed)
    lengths = [rng.randint(1, 100) for _ in range(rng.choice([0, 1, 5, 80]))]
    costs = [Cost(length, length + length**2 / 100) for length in lengths]
    ranks, budget = rng.randint(1, 9), rng.choice([1, 60, 150, 10_000])
    dealt = bin_pack(costs, ranks, budget)

    assert len(dealt) == ranks and len({len(batches) for batches in dealt}) == 1 and dealt[0]
    batches = [batch for of_rank in dealt for batch in of_rank]
    assert sorted(itertools.chain(*batches)) == list(range(len(costs)))
    assert all(len(batch) == 1 or sum(lengths[i] for i in batch) <= budget for batch in batches)
    work = [sum(costs[i].work for i in batch) for batch in batches]
    assert max(work) - min(work) <= max((cost.work for cost in costs), default=0) + 1e-6


def test_dealing_uses_no_more_micro_batches_than_needed():
    dealt = bin_pack([Cost(4352, 1.0)] * 1024, num_ranks=8, max_tokens=69_632)
    assert [[len(batch) for batch in of_rank] for of_rank in dealt] == [[16] * 8] * 8


@pytest.mark.parametrize("seed", range(40))
def test_dealing_keeps_the_tile_budget_too(seed):
    rng = random.Random(seed)
    tiles = [rng.choice([0, 0, 1, 5, 17]) for _ in range(rng.choice([1, 5, 80]))]
    costs = [
        Cost(n := rng.randint(1, 100) + 4 * count, n + 90 * count, tiles=count) for count in tiles
    ]
    dealt = bin_pack(costs, rng.randint(1, 4), 200, max_tiles := rng.choice([1, 18, 40]))
    batches = [batch for of_rank in dealt for batch in of_rank]
    assert sorted(itertools.chain(*batches)) == list(range(len(costs)))
    for batch in (batch for batch in batches if len(batch) > 1):
        assert sum(costs[i].tokens for i in batch) <= 200
        assert sum(tiles[i] for i in batch) <= max_tiles


def test_text_fills_the_room_that_heavy_images_leave():
    costs = [Cost(10, 1000, tiles=4)] + [Cost(10, 10)] * 19
    assert [len(batch) for batch in bin_pack(costs, 1, 100)[0]] == [10, 10]


@pytest.mark.parametrize("batch", ["batch_size: 9", "batch_tokens: 400"])
def test_the_batch_warms_up_and_resumes_anywhere(shards, batch):
    start = 2 if "size" in batch else 50
    settings = f"train={{epochs: 2, {batch}, batch_warmup_steps: 4, batch_warmup_start: {start}}}"
    planner = planner_for([{"path": str(shards)}], settings)
    plans = list(planner.steps(planner.start))
    if "size" in batch:
        assert [len(plan.visits) for plan in plans[:6]] == [2, 3, 5, 7, 9, 9]
    else:
        for plan, budget in zip(plans, [50, 137, 225, 312, 400, 400], strict=False):
            assert budget - 48 < sum(cost.tokens for cost in plan.costs) <= budget
    assert len(keys_of(plans)) == 100
    for done, plan in enumerate(plans, start=1):
        assert list(planner.steps(plan.cursors, done)) == plans[done:]
        assert planner.last_step(done, plan.cursors) == len(plans)


@pytest.mark.parametrize("seed", range(12))
def test_mandatory_sources_open_every_step_and_starve_nobody(tmp_path, seed):
    rng = random.Random(seed)
    mandatory = rng.sample("abc", rng.randint(1, 2))
    sources = [
        {
            "path": str(write_image_shards(tmp_path / name, [7], name)),
            "mandatory": name in mandatory,
        }
        for name in "abc"
    ]
    batch = rng.choice([f"batch_size={rng.randint(3, 6)}", f"batch_tokens={rng.randint(1, 400)}"])
    planner = planner_for(sources, "train.epochs=6", f"train.{batch}")
    plans = list(planner.steps(planner.start))
    assert planner.last_step(0, planner.start) == len(plans)
    weighted = Counter()
    for plan in plans:
        names = [visit.key[0] for visit in plan.visits]
        assert names[: len(mandatory)] == sorted(mandatory)
        weighted.update(names[len(mandatory) :])
    assert weighted == dict.fromkeys("abc", 6 * 7)
    for name in "abc":  # none is lost as a step closes
        assert len(set([key for key in keys_of(plans) if key[0] == name][:7])) == 7
    assert keys_of(planner.steps(plans[4].cursors, 5, plans[4].mandatory_draws)) == keys_of(
        plans[5:]
    )


def test_a_source_may_open_each_step_with_several_samples(shards):
    sources = [{"path": "builtin:scenes", "weight": 99}, {"path": str(shards), "mandatory": 3}]
    (plan,) = first_steps(planner_for(sources, "train.batch_size=5"), 1)
    assert [visit.source for visit in plan.visits] == [1, 1, 1, 0, 0]


def test_a_skipped_mandatory_sample_is_replaced(tmp_path):
    files = {f"m{n}.png": b"junk" if n else image_bytes() for n in range(4)}
    shard = write_tar(tmp_path / "m.tar", files | {f"m{n}.txt": "a" for n in range(4)})
    sources = [{"path": str(shard), "mandatory": True}, {"path": "builtin:scenes"}]
    plans = first_steps(planner_for(sources, "train.batch_size=2"), 5)
    assert {plan.visits[0].key for plan in plans} == {"m0"} and any(p.skipped for p in plans)
    write_tar(shard, {"m.png": b"junk", "m.txt": "a"})
    with pytest.raises(UserError, match="in a row of a mandatory source"):
        first_steps(planner_for(sources), 1)
