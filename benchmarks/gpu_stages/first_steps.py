"""The first steps of a tiny recipe, as a long run with the full-size recipes' layout settings:
python -m benchmarks.gpu_stages.first_steps RECIPE [key=value ...]"""

import math
import sys
import tempfile
from pathlib import Path

from benchmarks.speed import timing
from benchmarks.speed.timing import AUTO_LAYOUT, DS_TRAIN, FOLDER

STEPS = 8


def main() -> None:
    recipe, *overrides = sys.argv[1:]
    # So many steps that compiling pays. The run is ended from outside.
    settings = (*AUTO_LAYOUT, "train.steps=100000", "log.every=1", f"run.dir={FOLDER}")
    command = (*DS_TRAIN, "train", recipe, "--nproc=1", *settings, *overrides)
    with tempfile.TemporaryDirectory() as work:
        try:
            run = timing.run(command, Path(work), warm_up=1, timed=STEPS - 1)
        except (timing.Failure, KeyboardInterrupt) as failure:
            sys.exit(str(failure))
    print(run.summary)
    for key in ("loss", "grad_norm"):
        values = [math.nan if line[key] is None else line[key] for line in run.lines]
        print(f"{key}: {' '.join(f'{value:.4g}' for value in values)}")
        if not all(map(math.isfinite, values)):
            sys.exit(f"The {key} is NaN or Inf.")
    print(f"seconds: {' '.join(format(line['step_seconds'], '.3g') for line in run.lines)}")


if __name__ == "__main__":
    main()
