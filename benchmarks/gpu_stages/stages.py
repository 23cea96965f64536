"""The jobs of each stage, most informative first.

Compiling one kind of block takes over a minute, so a stage that is timed holds one model. Timed
jobs have the GPU to themselves.
"""

import sys
from pathlib import Path
from typing import NamedTuple

from ds_train.families import FAMILIES
from gpu_stages.deadline import Job

# Their tests compare each fast path with the plain one. The others marked gpu make stage 1b.
FAST_PATHS = (
    "tests/families/test_fast_paths.py",
    "tests/nn",
    "tests/families/unified/test_segments.py",
)
TIMED = {
    "2a": ["lumina-lora"],
    "2b": ["lumina-full"],
    "2c": ["unified-full"],
    "3a": ["dreambooth"],
    "3b": ["lumina", "lumina-cached"],
    "3c": ["nanovlm"],
    "3d": ["unified"],
    "3e": ["llada2", "llada2-block-fill"],
    "3f": ["engine", "loader", "fsdp2", "ddp", "fsdp2-no-sync"],
}
NAMES = ("1a", "1b", *TIMED)
# Or each of many processes would start a thread and a compiler for every core.
_PYTHON_AMONG_MANY = ("env", "OMP_NUM_THREADS=1", "TORCHINDUCTOR_COMPILE_THREADS=4", sys.executable)


class Host(NamedTuple):
    is_rehearsal: bool
    cores: int


def jobs_of(stage: str, host: Host, figures: Path) -> list[Job]:
    """A timed stage writes its JSON to `figures`."""
    if stage == "1a":
        families = [_first_steps(f"{family}/tiny") for family in FAMILIES]
        lora = [_first_steps(f"{family}/tiny", "lora.rank=16") for family in ("lumina", "bagel")]
        return [_tests("fast paths", host, *FAST_PATHS), *families, *lora]
    if stage == "1b":
        others = (f"--ignore={path}" for path in FAST_PATHS)
        return [_tests("the other tests marked gpu", host, "tests", *others)]
    options = [f"--case={case}" for case in TIMED[stage]]
    if host.is_rehearsal:
        options.append("--rehearse")
    command = (sys.executable, "benchmarks/speed.py", "--summary", f"--json={figures}", *options)
    return [Job(", ".join(TIMED[stage]), command)]


def _first_steps(*arguments: str) -> Job:
    return Job(
        " ".join(arguments), (*_PYTHON_AMONG_MANY, "-m", "gpu_stages.first_steps", *arguments)
    )


def _tests(name: str, host: Host, *selection: str) -> Job:
    # With -v, each verdict is printed at once, and survives the deadline.
    options = ["-m", "gpu", "-v", "--tb=short", "--durations=5", "-p", "no:cacheprovider"]
    options += [f"--numprocesses={max(host.cores // 2, 1)}", "--maxschedchunk=1"]
    return Job(name, (*_PYTHON_AMONG_MANY, "-m", "pytest", *options, *selection))
