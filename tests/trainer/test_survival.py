"""Every tiny recipe meets each fault in turn, and ends where its unbroken run does."""

import json
import random
import shutil
import signal

import numpy as np
import pytest

from ds_train.families import recipe_type
from tests import faults
from tests.families.unified.helpers import SMALL, write_mixture
from tests.families.unified.modus.helpers import sources, write_scenes
from tests.faults import train_with
from tests.helpers import Run, assert_same_state, read_lines, write_tar, zero_config
from tests.trainer.test_damage import flip_a_bit, steps_in

pytestmark = pytest.mark.timeout(250)
STEPS, BAD_STEP = 10, 2
COMMON = [
    f"train={{steps: {STEPS}, batch_size: 4, precision: fp32}}",
    # With the default, Adam would blow up the rounding of gradients that are really zero.
    "optimizer={lr: 3e-3, eps: 1e-5}",
    "schedule.warmup_steps=2",
    "checkpoint.every=2",
    "ema.decay=0.8",
    "log.every=1",
    "data={workers: 0, max_skipped: 0.5}",
    "sample={prompts: [], images: []}",
]


def settings_of(family, folder, shards):
    """Small models with a frozen part and two rates, and among their samples some broken ones."""
    broken = str(write_tar(folder / "broken.tar", {"a.png": "<html>", "a.json": "{"}))
    if family == "modus":
        own = [*SMALL, sources(write_scenes(folder / "a.tar", 6), "depth", "det", "mosaic")]
    elif family in ("bagel", "llada_o"):
        own = [*SMALL, write_mixture(folder)]
    else:
        path = {"lumina": str(shards), "nanovlm": "builtin:scenes", "llada2": "builtin:sorting"}
        own = [f"data.sources={json.dumps([{'path': path[family], 'limit': 20}])}"]
    listed = [each | {"weight": 3} for each in json.loads(own.pop().partition("=")[2])]
    listed.append({"path": broken, "weight": 1})
    frozen, slow, *_ = recipe_type(family).parts
    own += [
        f"data.sources={json.dumps(listed)}",
        f"optimizer.part_lr={{{frozen}: 0, {slow}: 1e-3}}",
    ]
    return [*own, *COMMON]


@pytest.mark.parametrize(
    "family",
    [
        "lumina",
        "llada2",
        "modus",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("nanovlm", "bagel", "llada_o")),
    ],
)
def test_kills_damage_bad_numbers_and_other_layouts(tmp_path, shards, family):
    settings, rng = settings_of(family, tmp_path, shards), random.Random(family)

    def start(name, fault=(), *overrides, ranks=2):
        both = (faults.all_of, (faults.nan_at, 1, [BAD_STEP], "loss"), fault)
        arguments = [*settings, *overrides]
        status, run = train_with(
            both, tmp_path / name, *arguments, ranks=ranks, recipe=f"{family}/tiny", patient=False
        )
        assert bool(status) == (fault[:1] in [(faults.kill_while_saving,), (faults.kill_soon,)])
        return run

    unbroken = start("unbroken")
    assert unbroken.curve("updates")[-1] == STEPS - 1
    assert read_lines(unbroken.path / "skipped.jsonl")

    assert steps_in(start("run", (faults.kill_while_saving, rng.randrange(2), 6))) == [2, 4]
    flip_a_bit(tmp_path / "run/checkpoints/step-00000004/weights-00001.safetensors")
    moved = shutil.copytree(tmp_path / "run", tmp_path / "moved")
    if family in ("bagel", "modus"):
        for step in (4, 6):
            start("run", (faults.kill_soon, rng.randrange(2), step, rng.uniform(0, 0.1)))
    run = start("run")
    assert_same_state(run, unbroken)
    np.testing.assert_array_equal(run.curve(), unbroken.curve())
    for log in ("skipped.jsonl", "bad_steps.jsonl"):
        assert read_lines(run.path / log) == read_lines(unbroken.path / log)

    stopped = start("moved", (faults.signal_at, 0, 5, signal.SIGTERM), ranks=1)
    assert "is missing or damaged" in stopped.output and steps_in(stopped) == [2, 4, 5]
    start("moved", (), zero_config(tmp_path, "zero2"), ranks=3)
    np.testing.assert_allclose(Run(moved).curve(), unbroken.curve(), rtol=1e-4)
    assert_same_state(Run(moved), unbroken, atol=1e-4)
