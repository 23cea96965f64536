"""Scores one run with a standard harness and with `ds-train eval`, on a task in a local file.

`lm-eval` takes a run of llada2/tiny. `lmms-eval` takes one of nanovlm/tiny, through
launch/lmms_eval.sh, and needs LMMS_PYTHON.
"""

import argparse
import json
import sys
from pathlib import Path

import datasets
import yaml

import ds_train
from benchmarks.commands import new_folder, timed
from benchmarks.learning.sorting import unseen_questions
from ds_train.commands.inference.inputs import SourceArgument
from ds_train.commands.inference.model import ModelSpec
from ds_train.evaluation.jobs import plan_jobs
from ds_train.trainer.callbacks.eval_results import read_results

SCRIPT = Path(__file__).resolve().parents[2] / "launch/lmms_eval.sh"
NUM_SAMPLES = 200
TASK = {
    "task": "local",
    "test_split": "test",
    "output_type": "generate_until",
    "doc_to_text": "question",
    "doc_to_target": "answer",
    "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
}


def write_task(work: Path, rows: list[dict], **keys: object) -> Path:
    datasets.Dataset.from_list(rows).to_parquet(table := work / "test.parquet")
    data = {"dataset_path": "parquet", "dataset_kwargs": {"data_files": {"test": str(table)}}}
    (work / "task").mkdir()
    (work / "task/local.yaml").write_text(yaml.safe_dump(TASK | data | keys))
    return table


def lm_eval(run: Path, work: Path) -> tuple[Path, float]:
    rows = [{"question": q, "answer": "".join(sorted(q))} for q in unseen_questions()[:NUM_SAMPLES]]
    table = write_task(work, rows, generation_kwargs={"until": []})
    timed(
        *(sys.executable, "-m", "ds_train.harness", "--model", "ds_train"),
        *("--model_args", f"pretrained={run}", "--apply_chat_template", "--tasks", "local"),
        *("--include_path", work / "task", "--output_path", work / "scores"),
    )
    results = json.loads(next(work.glob("scores/**/results*.json")).read_text())["results"]
    return table, results["local"]["exact_match,none"]


def lmms_eval(run: Path, work: Path) -> tuple[Path, float]:
    given = SourceArgument("builtin:questions", limit=NUM_SAMPLES)
    family = ModelSpec.open(run, given.overrides, ema=None).open_family()
    cases = [job.case for job in plan_jobs(family, given.open(family), print)]
    rows = [
        {"image": c.prompt.image, "question": c.prompt.text, "answer": c.reference} for c in cases
    ]
    table = write_task(work, rows, doc_to_visual="image", generation_kwargs={"max_new_tokens": 16})
    timed(
        SCRIPT,
        run,
        work / "step_1.json",
        "local",
        "--include_path",
        work / "task",
        "--batch_size",
        8,
    )
    return table, read_results(work / "step_1.json", 1)["local_exact_match"]


def main() -> None:
    harnesses = {"lm-eval": lm_eval, "lmms-eval": lmms_eval}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("harness", choices=harnesses)
    parser.add_argument("run", type=Path)
    parser.add_argument("--work", type=Path, default="runs/benchmark-harnesses")
    arguments = parser.parse_args()
    work = new_folder(arguments.work / arguments.harness)
    table, theirs = harnesses[arguments.harness](arguments.run.absolute(), work)
    ours = ds_train.evaluate(arguments.run, table, metrics="exact", out=work / "ours")["accuracy"]
    print(f"{arguments.harness}: {theirs:.3f}; ds-train eval: {ours:.3f}")
    sys.exit(ours != theirs)


if __name__ == "__main__":
    main()
