"""What keeps a start short on large data: streaming, stored counts, and shared indexing."""

import itertools
import json
import random

import pyarrow as pa
import pytest
from pyarrow import parquet

from ds_train.data import shards
from ds_train.data.dataset import open_sources, open_validation_sources, visits_in_order
from ds_train.data.loader import load_steps
from ds_train.data.planner import Planner
from ds_train.data.sources.caching import Builders
from ds_train.data.sources.tables import kinds as table_sources
from ds_train.data.sources.tar import TarReader
from ds_train.errors import UserError
from ds_train.recipe.data_schema import TrainingSource
from tests.helpers import (
    assert_same_state,
    build_family,
    build_planner,
    train,
    write_image_shards,
)
from tests.servers import serving
from tests.text_helpers import source, write_conversations

GROUP_ROWS = 10


def write_parquet(path, count, first=0, padding=0):
    rng = random.Random(first)
    rows = [
        {"question": str(n), "answer": str(n)[::-1], "raw": rng.randbytes(padding)}
        for n in range(first, first + count)
    ]
    options = {"row_group_size": GROUP_ROWS, "write_statistics": False}
    parquet.write_table(pa.Table.from_pylist(rows), path, **options)
    return path


@pytest.mark.timeout(200)
def test_remote_parquet_trains_before_it_is_fetched_and_resumes_exactly(tmp_path, monkeypatch):
    files = [write_parquet(tmp_path / f"{n}.parquet", 1000, 1000 * n, 3000) for n in range(2)]
    with serving(tmp_path) as server:

        def run(name, cache, steps, ranks=1):
            monkeypatch.setenv("DS_TRAIN_CACHE", str(tmp_path / cache))
            settings = [source(f"{server.url}/{{0..1}}.parquet"), "data.workers=1", "log.every=1"]
            settings += ["train={batch_size: 12, precision: fp32}", "sample.prompts=[]"]
            settings += ["schedule.kind=constant", f"train.steps={steps}"]
            return train(tmp_path / name, *settings, recipe="llada2/tiny", ranks=ranks)

        run("stopped", "first host", 1)
        assert server.bytes_sent < 0.05 * sum(file.stat().st_size for file in files)
        run("stopped", "first host", 5)
        resumed, unbroken = run("stopped", "second host", 12), run("unbroken", "third host", 12)
    assert list(resumed.curve()) == list(unbroken.curve())
    assert_same_state(resumed, unbroken, ["weights"])


def test_a_streamed_epoch_visits_each_row_once_and_holds_out_the_last(tmp_path):
    write_parquet(tmp_path / "a.parquet", 1205)
    with serving(tmp_path, failures=0.02) as server:
        streamed = source(f"{server.url}/a.parquet", holdout=0.02)
        family = build_family(streamed, "train={epochs: 1, batch_size: 100}", recipe="llada2/tiny")
        sources = open_sources(family.recipe.data, measurer=family)
        planner = Planner(family.recipe, sources, family.cost)
        keys = [visit.key for plan in planner.steps(planner.start) for visit in plan.visits]
        held_out = [v.key for v in visits_in_order(open_validation_sources(family.recipe, sources))]
    in_order = [f"row {number}" for number in range(1205)]
    assert held_out == in_order[-25:]
    assert sorted(keys) == sorted(in_order[:-25]) and keys != in_order[:-25]


@pytest.mark.parametrize("is_large", [True, False])
def test_a_large_hub_dataset_is_streamed_and_only_its_training_split(
    tmp_path, hub, monkeypatch, is_large
):
    monkeypatch.setattr(table_sources, "_MOST_DOWNLOADED", 10**6 if is_large else 10**9)
    file = write_parquet(tmp_path / "train-0.parquet", 1000, padding=5000)
    write_parquet(tmp_path / "test-0.parquet", 10)
    hub.push(name := f"someone/large-{is_large}", tmp_path)
    planner = build_planner(build_family(source(name), "train.batch_size=8", recipe="llada2/tiny"))
    visits = next(planner.steps(planner.start)).visits
    records = [json.loads(visit.read().files["json"]) for visit in visits]
    assert [f"row {each['question']}" for each in records] == [visit.key for visit in visits]
    assert (planner.epoch_size, len(visits)) == (1000, 8)
    assert (hub.bytes_sent < 0.05 * file.stat().st_size) == is_large


def test_a_cut_parquet_file_at_a_url_is_refused(tmp_path):
    file = write_parquet(tmp_path / "a.parquet", 30)
    file.write_bytes(file.read_bytes()[:-100])
    with serving(tmp_path) as server, pytest.raises(UserError, match="not a complete parquet"):
        build_planner(build_family(source(f"{server.url}/a.parquet"), recipe="llada2/tiny"))


def test_a_later_start_opens_no_index_to_hold_out_or_to_count_steps(tmp_path, monkeypatch):
    talk = source(write_conversations(tmp_path, 200), holdout=0.1)
    family = build_family(talk, "train={epochs: 2, batch_tokens: 500}", recipe="llada2/tiny")
    planner = build_planner(family)
    plans = list(planner.steps(planner.start))
    assert planner.last_step(0, planner.start) == len(plans) > 10

    monkeypatch.setattr(shards, "ShardIndex", None)
    later = build_planner(family)
    assert later.last_step(0, later.start) == later.last_step(7, plans[6].cursors) == len(plans)


def test_hosts_with_caches_of_their_own_share_their_indexes(tmp_path, monkeypatch):
    folder = write_image_shards(tmp_path / "shards", [2, 3])

    def summaries(host):
        monkeypatch.setenv("DS_TRAIN_CACHE", str(tmp_path / host))
        builders = Builders(exchange=tmp_path / "run")
        return [
            shard.summary
            for shard in shards.open_shards(TrainingSource(path=str(folder)), builders)
        ]

    first = summaries("first")
    monkeypatch.setattr(TarReader, "scan", None)
    assert summaries("second") == first


def test_planning_in_the_background_changes_no_step(small):
    family = build_family(*small)

    def loaded(plans_ahead):
        planner = build_planner(family)
        plans = itertools.islice(planner.steps(planner.start), 12)
        steps = load_steps(plans, family, 1, 2, False, 40, plans_ahead=plans_ahead)
        return [([each.names for each in step.micro_batches], step.cursors) for step in steps]

    assert loaded(plans_ahead=True) == loaded(plans_ahead=False) != []
