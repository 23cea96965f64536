import itertools

import pytest
import torch
from torch.profiler import profile

from ds_train.distributed.choice import Recompute
from ds_train.distributed.layout.activations import peak_bytes
from ds_train.distributed.layout.hardware import GIB, USABLE
from ds_train.distributed.layout.meta_model import MetaModel
from ds_train.distributed.ranks import Ranks
from tests.commands.check.helpers import checked
from tests.helpers import build_family, build_planner, run_ranks, zero_config


def compare_with_the_engine(data):
    from benchmarks.memory.estimate import compare

    ranks = Ranks.from_environment()
    ranks.connect(loader_workers=0)
    model = "model={width: 48, layers: 1, rope_dims: [4, 4, 4]}"
    for case in (["train.precision=fp32"], ["train.precision=bf16", "lora.rank=8"]):
        estimate, measured = compare(ranks, "zero3", data, model, *case)
        assert estimate == pytest.approx(measured, rel=0.1), case


def test_the_state_is_within_a_tenth_of_the_engines(shards):
    outcome = run_ranks(2, compare_with_the_engine, f"data.sources=[{shards}]")
    assert outcome.status == 0, outcome.output


def test_activations_are_near_those_of_a_real_pass(small):
    family = build_family(*small, "train.batch_size=20")
    planner = build_planner(family)
    visits = next(planner.steps(planner.start)).visits
    batch = family.collate([family.encode(visit.read()) for visit in visits])
    model = family.build_model()
    with profile(profile_memory=True) as traced:
        sum(family.losses(model, family.prepare(batch)).sums.values()).backward()
    events = [e for e in traced.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    family.sketch_encoders(torch.float32)
    estimate = peak_bytes(
        family, MetaModel.of(family, None, torch.float32).model, batch, Recompute()
    )
    assert estimate.plain == pytest.approx(max(itertools.accumulate(changes)), rel=0.1)


def test_the_advice_fits_when_it_is_followed(tmp_path, small):
    zero = zero_config(tmp_path, zero_optimization={"reduce_bucket_size": 1000})
    settings = [*small, zero, "model.layers=1", "train={steps: 2, batch_size: 8}"]
    gib = 0.4 * checked(tmp_path, *settings).need.on_gpu / GIB / USABLE
    report = checked(tmp_path, *settings, gib=gib)
    (remedy,) = report.remedies
    assert not report.need.fits and "train.activation_checkpointing=true" in remedy.overrides
    followed = checked(tmp_path, *settings, *remedy.overrides, gib=gib).need
    assert followed.fits and followed.on_gpu == remedy.need.on_gpu
