"""Installs the committed source from a wheel and from a git URL, and trains in an empty folder."""

import sys
import tempfile
from pathlib import Path

from benchmarks.commands import new_folder, read_lines, timed

CHECKOUT = Path(__file__).resolve().parents[2]


def install_and_train(requirement: object, work: Path) -> None:
    timed(sys.executable, "-m", "venv", work / "venv")
    programs, empty = work / "venv/bin", new_folder(work / "empty")
    constraints = CHECKOUT / "constraints.txt"
    timed(programs / "pip", "install", "--quiet", "--constraint", constraints, requirement)
    seconds = timed(programs / "ds-train", "train", "lumina/tiny", "train.steps=5", cwd=empty)
    step = read_lines(empty / "runs/lumina-tiny/metrics.jsonl")[-1]["step"]
    print(f"{requirement}: reached step {step} in {seconds:.0f} s")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        timed("git", "clone", "--quiet", CHECKOUT, work / "clone")
        timed(sys.executable, "-m", "build", "--wheel", work / "clone", quiet=True)
        install_and_train(next(work.glob("clone/dist/*.whl")), work / "from-wheel")
        install_and_train(f"git+{CHECKOUT.as_uri()}", work / "from-git")


if __name__ == "__main__":
    main()
