"""The jobs of each stage, most informative first.

Compiling one kind of block takes over a minute, so a stage that is timed holds one model. Timed
jobs have the GPU to themselves.
"""

import re
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu_stages.deadline import Job
from ds_train.families import FAMILIES

# Their tests compare each fast path with the plain one. The others marked gpu make stage 1b.
MODELS = ("tests/families/test_fast_paths.py",)
ON_RANDOM = "lora.allow_random_base=true"
KERNELS = ("tests/nn/", "tests/families/unified/test_segments.py")
TIMED = {
    "2a": ["lumina-lora"],
    "2b": ["lumina-full"],
    "2c": ["unified-full"],
    "3a": ["dreambooth"],
    "3b": ["lumina", "lumina-cached"],
    "3c": ["nanovlm"],
    "3d": ["unified"],
    "3e": ["llada2", "llada2-block-fill"],
    "3f": ["engine", "loader"],
    "3g": ["fsdp2", "ddp", "fsdp2-no-sync"],
    "3h": ["dreambooth-captions"],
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
        # A new Lumina's output layer is zero, and would pass no gradient to the adapters.
        lora = [
            _first_steps("lumina/tiny", "lora={rank: 16, full_parts: [output]}", ON_RANDOM),
            _first_steps("bagel/tiny", "lora.rank=16", ON_RANDOM),
            _first_steps("llada2/tiny", "lora={rank: 16, quantize: nf4}", ON_RANDOM),
        ]
        # With so many workers, xdist gives each compiling test its own.
        models = _tests("fast paths of models", _gpu_tests(MODELS), host.cores // 2)
        return [*families, models, _tests("kernels", _gpu_tests(KERNELS), host.cores // 4), *lora]
    if stage == "1b":
        files = [file for file in _gpu_tests(("tests/",)) if not file.startswith(MODELS + KERNELS)]
        return [_tests("the other tests marked gpu", files, host.cores // 2)]
    options = [f"--case={case}" for case in TIMED[stage]]
    if host.is_rehearsal:
        options.append("--rehearse")
    command = (sys.executable, "-m", "benchmarks.speed", "--summary", f"--json={figures}", *options)
    return [Job(", ".join(TIMED[stage]), command)]


def _first_steps(*arguments: str) -> Job:
    return Job(
        " ".join(arguments),
        (*_PYTHON_AMONG_MANY, "-m", "benchmarks.gpu_stages.first_steps", *arguments),
    )


def _gpu_tests(prefixes: tuple[str, ...]) -> list[str]:
    """Collecting the other files would take time, and packages that only they need."""
    files = sorted(Path("tests").rglob("test_*.py"))
    return [str(f) for f in files if str(f).startswith(prefixes) and "mark.gpu" in f.read_text()]


def _tests(name: str, files: list[str], workers: int) -> Job:
    lacking = {file: package for file in files if (package := _missing_extra(file))}
    name += "".join(f" (without {file}, which needs {each})" for file, each in lacking.items())
    # With -v, each verdict is printed at once, and survives the stage's deadline, the only one.
    options = ["-m", "gpu", "-v", "--tb=short", "--durations=5", "--timeout=0"]
    options += [f"--numprocesses={max(workers, 1)}", "--maxschedchunk=1"]
    chosen = [file for file in files if file not in lacking]
    return Job(name, (*_PYTHON_AMONG_MANY, "-m", "pytest", *options, *chosen))


def _missing_extra(file: str) -> str | None:
    """A GPU host need not have the optional packages."""
    imported = re.findall(r"^(?:import|from) (wandb|jsonschema)\b", Path(file).read_text(), re.M)
    return next((package for package in imported if not find_spec(package)), None)
