"""Traces, the time of each stage, imbalance, and what the boards are given."""

import atexit
import gzip
import json
from collections import Counter

import pytest
import torch
import wandb
import yaml
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from ds_train import errors
from ds_train.commands.train import preflight
from ds_train.errors import UserError
from ds_train.families import load_recipe
from ds_train.trainer.callbacks.profiler import Profiler
from ds_train.trainer.loggers import Loggers
from ds_train.trainer.timing import Load, StageClock, load_metrics
from tests import faults
from tests.helpers import build_family, train

pytestmark = pytest.mark.timeout(200)
STAGES = {"data", "wait", "encoders", "forward", "backward", "optimizer", "ema"}


@pytest.fixture(scope="module")
def traced(tmp_path_factory, small):
    settings = ["train.steps=4", "checkpoint.every=2", "profile={start: 2, steps: 2, ranks: [1]}"]
    return train(tmp_path_factory.mktemp("traced"), *small, *settings, ranks=2)


def test_the_trace_names_its_steps_and_stages_and_changes_nothing(traced, baseline):
    (path,) = (traced.path / "profile").iterdir()
    assert path.name == "steps-2-3-rank-1.json.gz" and str(path) in traced.output
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    names = Counter(event["name"] for event in events if event.get("cat") == "user_annotation")
    assert {name for name in names if name.startswith("step ")} == {"step 2", "step 3"}
    assert {names[stage] for stage in STAGES} == {2} and names["checkpoint"] == 1
    assert traced.curve() == pytest.approx(baseline.curve()[:4], rel=1e-5)


def report_at_exit():
    """A forked test rank skips the exit handlers, so they are run as its error is reported."""

    def run_handlers(_):
        atexit._run_exitfuncs()
        print("profiling:", torch.autograd._profiler_enabled())

    atexit._clear()
    faults._before(errors, "report", run_handlers)


def test_a_run_that_fails_inside_the_window_stops_the_profiler(tmp_path, small):
    """Python crashes if it exits with one running."""
    fault = (faults.all_of, (report_at_exit,), (faults.second_job_at, 1))
    status, run = faults.train_with(fault, tmp_path, *small, "profile.start=1", ranks=1)
    assert status == 2 and "profiling: False" in run.output, run.output


def test_stages_lie_within_the_step_and_only_several_ranks_have_imbalance(traced, baseline):
    for line in baseline.metrics:
        seconds = [line[f"stage_seconds/{stage}"] for stage in STAGES]
        assert min(seconds) > 0 and sum(seconds) <= line["step_seconds"]
        assert not any(name.startswith("imbalance/") for name in line)
    for name in ("tokens", "flops", "seconds"):
        values = traced.curve(f"imbalance/{name}")
        assert values.min() >= 1 and 1 < values.max() <= 2


def test_ranks_that_take_turns_at_the_larger_share_are_not_balanced():
    loads = [
        Load({"wait": 4, "forward": 2}, tokens=[30, 10], flops=[0, 0]),
        Load({"wait": 0, "forward": 6}, tokens=[10, 30], flops=[0, 0]),
    ]
    assert load_metrics(loads) == {
        "stage_seconds/wait": 1,
        "stage_seconds/forward": 2,
        "imbalance/tokens": 1.5,
        "imbalance/flops": 1,
        "imbalance/seconds": 1.5,
        "imbalance/slowest_rank": 1,
    }


@pytest.mark.gpu
def test_a_stage_on_a_gpu_lasts_until_its_kernels_have_run():
    clock = StageClock(torch.device("cuda"))
    with clock.stage("busy"):
        torch.cuda._sleep(10**9)
    with clock.stage("idle"):
        pass
    assert not torch.cuda.current_stream().query(), "the host has waited"
    seconds = clock.collect()
    assert seconds["busy"] > 10 * seconds["idle"]


def test_a_rank_that_the_run_lacks_cannot_be_traced():
    with pytest.raises(UserError, match="no rank 2 among 2"):
        Profiler.check(build_family("profile.ranks=[0, 2]"), None, 2)


def test_lora_counts_no_gradients_of_frozen_weights(tmp_path, small):
    def flops(run):
        return run.curve("mfu") * run.curve("step_seconds")

    settings = [*small, "train.steps=1", "log.peak_tflops=1"]
    whole = train(tmp_path / "whole", *settings)
    adapted = train(tmp_path / "lora", *settings, "lora={rank: 1, allow_random_base: true}")
    assert 2 / 3 < (flops(adapted) / flops(whole)).item() < 0.7


def test_the_recipe_is_shown_as_text(tmp_path, small):
    train(tmp_path, *small, "train.steps=1", "sample.prompts=['# <b>']")
    (event,) = (
        EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tensors("recipe/text_summary")
    )
    text = event.tensor_proto.string_val[0].decode()
    assert all(line.startswith("    ") for line in text.splitlines())
    assert yaml.safe_load(text)["sample"]["prompts"] == ["# <b>"]


def wandb_records(file):
    """An offline log is a 7-byte header, then records that each follow 7 bytes of their own."""
    data, place = file.read_bytes(), 7
    assert len(data) < 2**15, "records would span blocks"
    while place < len(data):
        length = int.from_bytes(data[place + 4 : place + 6], "little")
        yield Record.FromString(data[place + 7 : place + 7 + length])
        place += 7 + length


def test_wandb_keeps_its_run_across_starts_and_takes_late_steps(tmp_path, monkeypatch, logged):
    def offline_only(init=wandb.init, **arguments):
        if arguments.get("mode") != "offline":
            raise wandb.errors.CommError("no network")
        return init(**arguments)

    monkeypatch.setattr(wandb, "init", offline_only)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    path = tmp_path / "run"
    try:
        for first_step, offline in [(0, "true"), (21, "false")]:
            settings = [f"run.dir={path}", f"log.wandb={{project: p, offline: {offline}}}"]
            boards = Loggers(load_recipe("lumina/tiny", settings), {}, first_step)
            boards.add_scalars(first_step + 20, {"loss/total": 0.5})
            boards.add_scalars(10, {"lmms_eval/a": 0.25})
            boards.show("samples", 20, Image.new("RGB", (4, 4)), "<script>")
            boards.close()
    finally:
        wandb.teardown()
    assert len(logged) == 1 and "logs offline" in logged[0]
    files = sorted(path.glob("wandb/offline-run-*/*.wandb"))
    assert {file.stem for file in files} == {f"run-{(path / 'wandb/run-id').read_text().strip()}"}
    records = list(wandb_records(files[-1]))
    rows = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
        for record in records
        if (items := record.history.item)
    ]
    assert [row["step"] for row in rows] == [41, 10, 20, 20] and rows[1]["lmms_eval/a"] == 0.25
    assert any((r.metric.glob_name, r.metric.step_metric) == ("*", "step") for r in records)
    media = files[-1].parent / "files/media"
    assert any(media.rglob("*.png")) and "&lt;script&gt;" in next(media.rglob("*.html")).read_text()


def test_a_missing_wandb_is_named_before_the_run(monkeypatch):
    monkeypatch.setattr(preflight.metadata, "distributions", lambda name: [])
    with pytest.raises(UserError, match="pip install wandb"):
        preflight.preflight("lumina/tiny", ["log.wandb.project=p"])
