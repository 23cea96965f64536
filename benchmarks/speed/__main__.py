"""Times `ds-train train` and a plain PyTorch loop over stock models, in turns.

It needs no network, and sizes itself for the CPU or the first GPU. docs/speed.md has the method.
"""

import argparse
import json
import operator
import os
import signal
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

import torch

from benchmarks.speed import report, sizes, texts, timing
from benchmarks.speed.cases import CASES, TARGETS, Commands
from benchmarks.speed.recipes import Recipes
from benchmarks.speed.timing import Command, Failure, Run
from ds_train.distributed import devices
from ds_train.processes import usable_cores

ROOT = Path(__file__).resolve().parents[2]
MIN_ROWS = 128


@dataclass
class Bench:
    commands: Commands
    size: sizes.Sizes
    matmul_rate: float
    rounds: int
    shows_summary: bool
    _latest: dict[Command, Run] = field(default_factory=dict)

    def run(self, *commands: Command) -> list[Run]:
        """A GPU holds one side at a time. With one round, its cases share a common baseline."""
        size = self.size
        settings = self.commands.recipes.work, size.warm_up_steps, size.timed_steps
        if not size.is_for_gpu:
            return timing.run_in_turns(commands, *settings)
        for command in commands:
            if self.rounds > 1 or command not in self._latest:
                self._latest[command] = timing.run(command, *settings)
        return [self._latest[command] for command in commands]

    def compare(self, name: str) -> dict[str, object]:
        case, ours, baseline = CASES[name], [], []
        sides, note = case.sides(self.commands), case.note
        stated_peak = f"log.peak_tflops={self.matmul_rate / 1e12:f}"
        for _ in range(self.rounds):
            mine, theirs = self.run((*sides.ours, stated_peak), sides.baseline)
            ours.append(mine)
            baseline.append(theirs)
            if case.has_same_loss:
                precision = self.size.precision
                difference = timing.check_same_training(mine.lines, theirs.lines, precision)
                note = f"losses and gradient norms agree within {difference:.0e}"
        steps = [report.values(runs, f"{case.unit}_per_second") for runs in (ours, baseline)]
        rates = list(map(median, steps))
        flops = report.useful_flops(ours, self.matmul_rate)
        print(f"{name}: {rates[0] / rates[1]:.2f} times the baseline ({note})")
        print(f"  by step  {report.with_spread(list(map(operator.truediv, *steps)))} times")
        for side, runs in (("ours", ours), ("baseline", baseline)):
            known = flops if runs is ours or case.has_same_loss else []
            print(f"  {side:<9}{report.describe_side(runs, case.unit, known, self.matmul_rate)}")
        self.show_summary(ours[0])
        return {"case": name, "ours": rates[0], "baseline": rates[1], "ratio": rates[0] / rates[1]}

    def measure_target(self, name: str) -> None:
        command, title = TARGETS[name]
        run = timing.run(command(self.commands), self.commands.recipes.work, warm_up=2, timed=5)
        print(f"{name}: {title}\n  {report.describe_target(run)}")
        self.show_summary(run)

    def show_summary(self, run: Run) -> None:
        if self.shows_summary and run.summary:
            print(textwrap.indent(run.summary, "  | "))


def measure_matmul_rate(size: sizes.Sizes) -> float:
    """The best of some large matmuls, in operations a second."""
    side, repeats = (8192, 10) if size.device == "cuda" else (1024, 1)
    matrix = torch.randn(side, side, device=size.device, dtype=devices.DTYPES[size.precision])
    seconds = []
    for _ in range(12):
        started = time.perf_counter()
        for _ in range(repeats):
            product = torch.nn.functional.linear(matrix, matrix)
        product[0, 0].item()  # waits for the device
        seconds.append(time.perf_counter() - started)
    return repeats * 2 * side**3 / min(seconds)


def share_settings(work: Path, threads: int) -> None:
    """Through the environment, which both sides' processes inherit."""
    torch.set_num_threads(threads)
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ.update(
        OMP_NUM_THREADS=str(threads),
        PYTHONPATH=os.pathsep.join(paths),
        DS_TRAIN_CACHE=str(work / "indexes"),
        HF_HUB_OFFLINE="1",
        TOKENIZERS_PARALLELISM="false",
    )
    if not torch.cuda.is_available():
        os.environ.setdefault("DS_ACCELERATOR", "cpu")  # or DeepSpeed warns that it found no GPU


def read_gsm8k(folder: str) -> list[dict[str, str]]:
    file = Path(folder, "train.jsonl")
    try:
        records = map(json.loads, filter(str.strip, file.read_text("utf-8-sig").split("\n")))
        rows = [{key: record[key] for key in ("question", "answer")} for record in records]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise argparse.ArgumentTypeError(f"{file} is not GSM8K's: {error!r}") from None
    if len(rows) < MIN_ROWS:
        raise argparse.ArgumentTypeError(f"{file} has fewer than {MIN_ROWS} rows")
    return rows


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--case", action="append", choices=[*CASES, *TARGETS], help="by default all; may repeat")
    add("--json", type=Path, metavar="FILE", help="where to write the throughputs")
    add("--rounds", type=int, default=1, help="how often both sides are started; by default once")
    add("--steps", type=int, help="timed steps in a round; by default 16, or 12 on a GPU")
    add("--summary", action="store_true", help="also print our side's start-up summary")
    add("--rehearse", action="store_true", help="what a GPU would run, on the CPU with small sizes")
    add(
        "--gsm8k",
        type=read_gsm8k,
        metavar="FOLDER",
        help="one with train.jsonl, in place of generated text",
    )
    add("overrides", nargs="*", metavar="key=value", help="recipe keys, for our side alone")
    arguments = parser.parse_intermixed_args()
    if arguments.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available() and (asked := TARGETS.keys() & set(arguments.case or ())):
        parser.error(f"{min(asked)} needs a GPU, or --rehearse")
    if arguments.steps is not None and arguments.steps < 2:
        parser.error("--steps must be at least 2")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        parser.error(f"--json: {arguments.json} must be a file in a folder that exists")
    if stray := [each for each in arguments.overrides if "=" not in each]:
        parser.error(f"{stray[0]} is not key=value. A case's name goes after --case")
    return arguments


def choose_sizes(arguments: argparse.Namespace) -> sizes.Sizes:
    size = sizes.CUDA if torch.cuda.is_available() else sizes.CPU
    size = sizes.REHEARSAL if arguments.rehearse else size
    workers = min(size.workers, max(usable_cores() // 2, 1))
    return replace(size, workers=workers, timed_steps=arguments.steps or size.timed_steps)


def runnable(names: list[str], size: sizes.Sizes) -> Iterator[str]:
    for name in dict.fromkeys(names):
        ranks = CASES[name].ranks if name in CASES else 1
        if size.device == "cuda" and ranks > torch.cuda.device_count():
            print(f"{name}: left out, as it needs {ranks} GPUs")
        else:
            yield name


def main() -> None:
    arguments = parse_arguments()
    size = choose_sizes(arguments)
    names = arguments.case or [*CASES, *(TARGETS if size.is_for_gpu else ())]
    results, failed, threads = [], [], max(usable_cores() - size.workers, 1)
    sys.stdout.reconfigure(line_buffering=True)
    # As Ctrl-C does, so that the endless run of the moment is ended too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="ds-train-speed-") as folder:
        share_settings(work := Path(folder), threads)
        rows = arguments.gsm8k or texts.generate_rows()
        commands = Commands(Recipes(work, size, rows), arguments.overrides)
        rate = measure_matmul_rate(size)
        bench = Bench(commands, size, rate, arguments.rounds, arguments.summary)
        torch.cuda.empty_cache()
        print(
            f"{devices.device_name(torch.device(size.device))}, {size.precision}, torch "
            f"{torch.__version__}, {threads} thread(s), {size.workers} loader worker(s); "
            f"matmul rate {rate / 1e9:,.0f} GFLOP/s. Medians, with quartiles in brackets."
        )
        for name in runnable(names, size):
            started = time.monotonic()
            try:
                if name in TARGETS:
                    bench.measure_target(name)
                else:
                    results.append(bench.compare(name))
                print(f"  took {time.monotonic() - started:.0f} s")
            except Failure as failure:
                failed.append(name)
                print(f"{name} FAILED: {failure}", file=sys.stderr)
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt as interrupt:
        sys.exit(str(interrupt) or "Interrupted.")
