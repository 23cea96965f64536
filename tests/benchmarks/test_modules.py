"""Benchmarks use the product's internals, and are too long to run here. These keep them alive."""

import subprocess
import sys

from benchmarks.data import planner
from tests.helpers import ROOT


def test_every_benchmark_imports():
    files = [file.relative_to(ROOT) for file in ROOT.glob("benchmarks/**/*.py")]
    names = [".".join(file.with_suffix("").parts).removesuffix(".__init__") for file in files]
    code = "import importlib, sys; print(len([*map(importlib.import_module, sys.argv[1:])]))"
    result = subprocess.run(
        [sys.executable, "-c", code, *names], cwd=ROOT, capture_output=True, text=True, timeout=200
    )
    assert result.stdout.split()[-1:] == [str(len(names))], result.stderr


def test_the_planner_benchmark_plans_a_full_step(tmp_path):
    sources, family = planner.write_sources(tmp_path, 1, 200), planner.family_for(2)
    step = next(planner.steps_of(family, sources, 2))
    assert len(step.assigned) == 2 and 0.7 < planner.evenness(family, [step])["fill"] <= 1
