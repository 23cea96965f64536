"""Checks and times the CUDA path, in stages that each end within 8 minutes."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu_stages import stages
from benchmarks.gpu_stages.deadline import GRACE_SECONDS, Outcome, run_jobs
from ds_train.processes import usable_cores

ROOT = Path(__file__).resolve().parents[2]
STAGE_SECONDS = 470  # the rest of the 8 minutes is for starting, and for deleting scratch files


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benchmarks/gpu.sh [WHEELS]", description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help="such as 2 or 2a; by default all")
    add("--rehearse", action="store_true", help="on the CPU with small sizes, as without a GPU")
    add("--seconds", type=int, default=STAGE_SECONDS, help="each stage's deadline")
    add("--spent", type=int, default=0, help=argparse.SUPPRESS)  # on installing the wheels
    arguments = parser.parse_intermixed_args()
    if arguments.seconds <= GRACE_SECONDS:
        parser.error(f"--seconds must be more than {GRACE_SECONDS}")
    chosen = []
    for wanted in arguments.stages or stages.NAMES:
        if not (names := [name for name in stages.NAMES if wanted in (name, name[0])]):
            parser.error(f"there is no stage {wanted}. Choose from {', '.join(stages.NAMES)}")
        chosen += names
    arguments.stages = list(dict.fromkeys(chosen))
    return arguments


def has_gpu() -> bool:
    """Asks another process, so that this one holds nothing on the device."""
    question = "import torch; print(torch.cuda.is_available())"
    return subprocess.check_output([sys.executable, "-c", question], text=True).endswith("True\n")


def share_settings(is_rehearsal: bool) -> None:
    os.environ.update(HF_HUB_OFFLINE="1", PYTHONUNBUFFERED="1")
    if is_rehearsal:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # It outlives this command, so a stage that was cut short gets further the next time.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(ROOT / "runs/gpu-cache/inductor"))
    os.environ.setdefault("TRITON_CACHE_DIR", str(ROOT / "runs/gpu-cache/triton"))


def run_stage(name: str, host: stages.Host, seconds: float, out: Path) -> list[str]:
    """Returns the jobs that did not pass. Stages of one number share a log, to keep files few."""
    failed = []

    def report(outcome: Outcome) -> None:
        mode = " (rehearsal)" if host.is_rehearsal else ""
        title = f"{name}{mode}, {outcome.name}: {outcome.verdict} after {outcome.seconds:.0f} s"
        text = f"=== {title}\n{outcome.output}"
        with (out / f"stage{name[0]}.txt").open("a") as file:
            print(text, file=file)
        print(text, flush=True)
        if outcome.verdict != "passed":
            failed.append(title)

    with tempfile.TemporaryDirectory(prefix="gpu-") as folder:
        os.environ["TMPDIR"] = folder  # so that what a killed job leaves is deleted too
        jobs = stages.jobs_of(name, host, figures := Path(folder, "speed.json"))
        try:
            run_jobs(jobs, seconds, max(host.cores - 1, 1), Path(folder), report)
        finally:
            keep_figures(figures, out / ("rehearsal.json" if host.is_rehearsal else "speed.json"))
    return failed


def keep_figures(new: Path, kept: Path) -> None:
    if new.exists():
        files = [file for file in (kept, new) if file.exists()]
        cases = {each["case"]: each for file in files for each in json.loads(file.read_text())}
        kept.write_text(json.dumps(list(cases.values()), indent=1) + "\n")


def main() -> None:
    arguments = parse_arguments()
    # SIGINT too: a shell's background command starts with it ignored, as would its jobs.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    out = Path(os.environ.get("OUT") or ROOT / "runs/gpu").resolve()
    out.mkdir(parents=True, exist_ok=True)
    os.chdir(ROOT)
    host = stages.Host(arguments.rehearse or not has_gpu(), usable_cores())
    share_settings(host.is_rehearsal)
    if host.is_rehearsal:
        print("Rehearsing on the CPU, with small sizes. The figures mean nothing.", flush=True)
    failed, spent = [], arguments.spent
    try:
        for name in arguments.stages:
            failed += run_stage(name, host, arguments.seconds - spent, out)
            spent = 0
    except KeyboardInterrupt:
        failed.append("Interrupted.")
    print(f"The results are in {out}.", flush=True)
    sys.exit("\n".join(failed) or 0)


if __name__ == "__main__":
    main()
