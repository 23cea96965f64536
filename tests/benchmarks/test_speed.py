import subprocess
import sys
from statistics import mean

import psutil
import pytest

from benchmarks.speed.texts import generate_rows
from benchmarks.speed.timing import Failure, check_same_training
from tests.helpers import ROOT


@pytest.mark.parametrize("change", [{"loss": 2.01}, {"grad_norm": 0.51}, {"grad_norm": None}])
def test_the_benchmark_refuses_sides_that_train_differently(change):
    line = {"loss": 2.0, "grad_norm": 0.5}
    assert check_same_training([line] * 3, [line] * 3, "fp32") == 0
    with pytest.raises(Failure, match="at step 3"):
        check_same_training([line, line, line | change], [line] * 3, "fp32")


def test_generated_text_is_as_long_as_gsm8k(monkeypatch):
    from benchmarks.speed.inputs import train_tokenizer

    rows = generate_rows()
    assert rows == generate_rows()
    tokenizer = train_tokenizer(rows)
    # The means of GSM8K's training set, under a tokenizer that is trained on it in the same way.
    for key, words, tokens in (("question", 45.1, 71.5), ("answer", 51.7, 107.2)):
        texts = [row[key] for row in rows]
        assert mean(len(text.split()) for text in texts) == pytest.approx(words, rel=0.05)
        assert mean(map(len, tokenizer(texts)["input_ids"])) == pytest.approx(tokens, rel=0.1)


def test_a_deadline_keeps_partial_output_and_ends_orphans(tmp_path):
    """In a process of its own, as it ends all its descendants."""
    script = """
import pathlib, sys
from benchmarks.gpu_stages.deadline import GRACE_SECONDS, Job, run_jobs

orphan = "import subprocess as s; print(s.Popen(['sleep', '99'], start_new_session=True).pid)"
slow = "import time; print('partial', flush=True); time.sleep(99)"
sources = {"orphan": orphan, "failing": "1 / 0", "slow": slow, "late": ""}
jobs = [Job(name, (sys.executable, "-S", "-c", source)) for name, source in sources.items()]
report = lambda each: print(each.verdict, *each.output.split()[:1], sep=":")
run_jobs(jobs, GRACE_SECONDS + 3, 1, pathlib.Path(sys.argv[1]), report)
"""
    command = [sys.executable, "-c", script, tmp_path]
    first, *others = subprocess.check_output(command, cwd=ROOT, text=True).split("\n")
    assert others == ["FAILED:Traceback", "CUT SHORT:partial", "NOT STARTED", ""]
    assert not psutil.pid_exists(int(first.removeprefix("passed:")))


def test_the_gpu_stages_hold_every_case(monkeypatch):
    from benchmarks.gpu_stages.stages import TIMED
    from benchmarks.speed.cases import CASES, TARGETS

    assert sorted(case for cases in TIMED.values() for case in cases) == sorted([*CASES, *TARGETS])
