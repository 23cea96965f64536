"""Trains llada2/tiny, then has it sort strings of digits that are in none of its data."""

import argparse
import random
import sys
from pathlib import Path

from benchmarks.commands import DS_TRAIN, new_folder, read_lines, timed
from ds_train.data.sources.builtin.sorting import LENGTHS, sorting_table

NUM_CASES, TARGET_ACCURACY = 500, 0.9


def unseen_questions() -> list[str]:
    seen = {record["question"] for record in read_lines(sorting_table())}
    rng, questions = random.Random(1), []
    while len(questions) < NUM_CASES:
        question = "".join(rng.choices("0123456789", k=rng.choice(LENGTHS)))
        if question not in seen:
            seen.add(question)
            questions.append(question)
    return questions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default="runs/benchmark-sorting")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    work = new_folder(arguments.work)
    seconds = timed(
        *DS_TRAIN, "train", "llada2/tiny", "run.dir=run", *arguments.overrides, cwd=work
    )
    prompts = [f"--prompt={question}" for question in unseen_questions()]
    timed(*DS_TRAIN, "sample", "run", "--out", "answers", *prompts, cwd=work, quiet=True)

    solved = sum(
        (work / "answers" / row["file"]).read_text() == "".join(sorted(row["prompt"]))
        for row in read_lines(work / "answers/prompts.jsonl")
    )
    print(f"solved {solved / NUM_CASES:.1%} of {NUM_CASES} (target {TARGET_ACCURACY:.0%})")
    print(f"training {seconds:.0f} s")
    sys.exit(solved / NUM_CASES < TARGET_ACCURACY)


if __name__ == "__main__":
    main()
