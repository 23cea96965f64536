"""Benchmarks use the product's internals, and are too long to run here. So this imports each."""

import subprocess
import sys

from tests.helpers import ROOT


def test_every_benchmark_imports():
    files = [file.relative_to(ROOT) for file in ROOT.glob("benchmarks/**/*.py")]
    names = [".".join(file.with_suffix("").parts).removesuffix(".__init__") for file in files]
    code = "import importlib, sys; print(len([*map(importlib.import_module, sys.argv[1:])]))"
    result = subprocess.run(
        [sys.executable, "-c", code, *names], cwd=ROOT, capture_output=True, text=True, timeout=200
    )
    assert result.stdout.split()[-1:] == [str(len(names))], result.stderr
