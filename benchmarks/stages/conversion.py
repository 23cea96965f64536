"""Runs llada2/convert on plain text, and gives its masked loss on other text, before and after."""

import json
import sys
from pathlib import Path

from benchmarks.commands import new_folder, read_lines
from benchmarks.stages.runs import parser_of, train


def main() -> None:
    parser = parser_of(__doc__, "conversion")
    parser.add_argument("--train", type=Path, required=True, help="a source of plain text")
    parser.add_argument("--unseen", type=Path, required=True, help="and another")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    sources = [f"data.sources={json.dumps([str(arguments.train)])}", "log.every=1"]
    sources.append(f"validation.sources={json.dumps([str(arguments.unseen)])}")
    run = train(
        "llada2/convert", new_folder(arguments.work) / "run", *sources, *arguments.overrides
    )
    first, *_, last = read_lines(run / "validation.jsonl")
    norms = [line["grad_norm"] for line in read_lines(run / "metrics.jsonl")]
    print(f"loss/answer on {last['samples']} pieces: {first['loss/answer']:.3f}", end=" -> ")
    print(f"{last['loss/answer']:.3f}; the largest gradient norm is {max(norms):.1f}")
    sys.exit(last["loss/answer"] >= first["loss/answer"])


if __name__ == "__main__":
    main()
