"""What the benchmarks of this folder share."""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path

from benchmarks.commands import DS_TRAIN, timed


def parser_of(description: str, name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--work", type=Path, default=f"runs/benchmark-{name}")
    return parser


def train(recipe: str, run: Path, *overrides: str) -> Path:
    own = ["data.workers=0", "sample.prompts=[]", "validation.examples=0", f"run.dir={run}"]
    timed(*DS_TRAIN, "train", recipe, *own, *overrides, quiet=True)
    return run


def write_lines(path: Path, records: Iterable[dict]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
