"""Answers 64 questions with each text family: one at a time, in batches, and on two ranks.

Each tiny recipe first trains briefly on two ZeRO-3 ranks, whose validation answers them too.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

import ds_train
from benchmarks.commands import DS_TRAIN, new_folder, read_lines, timed
from ds_train.commands.inference.inputs import SourceArgument
from ds_train.commands.inference.model import LoadedModel, ModelSpec, default_device
from ds_train.evaluation.jobs import plan_jobs
from ds_train.family import EncoderUse

NUM_PROMPTS, TARGET_RATIO = 64, 3
SOURCES = dict.fromkeys(["nanovlm", "bagel", "llada_o", "modus"], "builtin:questions")
SOURCES["llada2"] = "builtin:sorting"


def answers_and_seconds(model: Path, source: str, *overrides: str, repeats: int = 3):
    """The median time of generating alone, without loading the model or the data."""
    given = SourceArgument(source, limit=NUM_PROMPTS)
    spec = ModelSpec.open(model, [*overrides, *given.overrides], ema=None)
    family = spec.open_family()
    prompts = [job.case.prompt for job in plan_jobs(family, given.open(family), print)]
    loaded, seconds = LoadedModel(spec, family, EncoderUse(prompts), default_device()), []
    for _ in range(repeats):
        started = time.perf_counter()
        answers = list(loaded.generate(prompts))
        seconds.append(time.perf_counter() - started)
    return answers, statistics.median(seconds)


def compare(name: str, model: Path, source: str, *overrides: str, repeats: int = 3):
    alone, slow = answers_and_seconds(
        model, source, *overrides, "sample.batch_size=1", repeats=repeats
    )
    batched, fast = answers_and_seconds(model, source, *overrides, repeats=repeats)
    same = sum(a == b for a, b in zip(alone, batched, strict=True))
    print(f"{name}: {slow:.2f} s -> {fast:.2f} s, {slow / fast:.1f} times as fast; ", end="")
    print(f"{same} of {len(alone)} answers the same, {len(set(alone))} distinct", flush=True)
    return alone, alone == batched and slow / fast >= TARGET_RATIO


def check_family(name: str, work: Path, steps: int) -> bool:
    source = {"path": SOURCES[name], "limit": NUM_PROMPTS}
    run = ds_train.fit(
        f"{name}/tiny",
        *(f"run.dir={work / name}", f"train.steps={steps}", "sample.prompts=[]"),
        f"data.sources=[{SOURCES[name]}]",
        f"validation={{sources: [{json.dumps(source)}], every: 0, examples: {NUM_PROMPTS}}}",
        nproc=2,
    )
    alone, is_met = compare(name, run.path, SOURCES[name])
    flags = ["--input", "validation", "--nproc=2", "--out", run.path / "two"]
    timed(*DS_TRAIN, "sample", run, *flags, quiet=True)
    on_two = [line["answer"] for line in read_lines(run.path / "two/prompts.jsonl")]
    shown = (run.path / f"samples/validation-{steps:08d}.txt").read_text().split("\nModel:    ")
    sharded = [each.partition("\n\nQuestion: ")[0].removesuffix("\n\n") for each in shown[1:]]
    print(f"{name}: the same with --nproc 2: {on_two == alone}; under ZeRO-3: {sharded == alone}")
    return is_met and on_two == sharded == alone


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default="runs/benchmark-generation")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--questions", help="A source of texts, for the real SmolVLM-256M too.")
    parser.add_argument("families", nargs="*", default=SOURCES)
    arguments = parser.parse_args()
    work = new_folder(arguments.work)
    are_met = [check_family(name, work, arguments.steps) for name in arguments.families]
    if arguments.questions:
        model, length = Path("HuggingFaceTB/SmolVLM-256M-Instruct"), "sample.max_tokens=32"
        are_met.append(compare("SmolVLM", model, arguments.questions, length, repeats=1)[1])
    sys.exit(not all(are_met))


if __name__ == "__main__":
    main()
