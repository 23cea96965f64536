"""Accuracy against forward passes on the sorting task, with and without training to edit."""

import logging
import random
import sys
from pathlib import Path

import ds_train
from benchmarks.commands import new_folder, read_lines
from benchmarks.learning.sorting import unseen_questions
from benchmarks.stages.runs import parser_of, train, write_lines

THRESHOLDS = (0.0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99, 1.0)
# Editing spends a pass on seeing that a block needs no more, which only long blocks repay.
SETTINGS = ["diffusion.block_size=16", "sample.max_tokens=16"]
EDITING = "sample.editing_threshold=0.5"


def write_cases(path: Path, questions: list[str]) -> Path:
    return write_lines(path, ({"question": q, "answer": "".join(sorted(q))} for q in questions))


def curve(run: Path, source: Path, name: str, *overrides: str) -> list[tuple[float, float]]:
    """The accuracy and the passes for an answer, at each threshold."""
    points = []
    for threshold in THRESHOLDS:
        out, own = run.with_name(f"{name}-{threshold}"), f"sample.threshold={threshold}"
        result = ds_train.evaluate(run, source, own, *overrides, metrics="exact", out=out)
        passes = [line["passes"] for line in read_lines(out / "predictions.jsonl")]
        points.append((result["accuracy"], sum(passes) / len(passes)))
    return points


def main() -> None:
    parser = parser_of(__doc__, "editing")
    parser.add_argument("--digits", type=int, help="so many in each string, in place of 5 to 10")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    work, settings, unseen = new_folder(arguments.work), [*SETTINGS], unseen_questions()
    if digits := arguments.digits:
        rng = random.Random(0)
        strings = ["".join(rng.choices("0123456789", k=digits)) for _ in range(20_500)]
        seen, unseen = write_cases(work / "seen.jsonl", strings[500:]), strings[:500]
        settings += [f"data.sources=[{seen}]", f"sample.max_tokens={digits + 4}"]
    settings += arguments.overrides
    source = write_cases(work / "unseen.jsonl", unseen)
    plain = train("llada2/tiny", work / "plain", *settings)
    editor = train("llada2/tiny", work / "editor", *settings, "diffusion.editing={}")
    logging.disable(logging.INFO)
    curves = {
        "Not trained to edit": curve(plain, source, "plain"),
        "Trained to edit, editing": curve(editor, source, "editing", EDITING),
        "Trained to edit, not editing": curve(editor, source, "unedited"),
    }
    print(f"| Threshold | {' | '.join(curves)} |\n{'|---' * (1 + len(curves))}|")
    for threshold, *points in zip(THRESHOLDS, *curves.values(), strict=True):
        cells = (f"{accuracy:.1%} in {passes:.2f}" for accuracy, passes in points)
        print(f"| {threshold:g} | {' | '.join(cells)} |")
    without, with_editing, _ = curves.values()
    best, passes = max(without, key=lambda point: (point[0], -point[1]))
    fewest = min((own for accuracy, own in with_editing if accuracy >= best), default=float("inf"))
    print(f"Passes for {best:.1%}: {passes:.2f} without editing, and {fewest:.2f} with it.")
    sys.exit(fewest >= passes)


if __name__ == "__main__":
    main()
