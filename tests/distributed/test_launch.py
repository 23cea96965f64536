"""What a rank sets up for itself, so that nobody has to."""

import os
import subprocess
import sys

import pytest

from ds_train.processes import set_default_environment

ALLOCATOR, COMPILER = "PYTORCH_CUDA_ALLOC_CONF", "TORCHINDUCTOR_CACHE_DIR"


@pytest.mark.parametrize(
    ("given", "added"),
    [
        ({}, {ALLOCATOR: "expandable_segments:True", COMPILER: "/kept/compiler"}),
        ({ALLOCATOR: "", COMPILER: "/mine"}, {}),
        ({"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}, {COMPILER: "/kept/compiler"}),
    ],
)
def test_the_users_variables_come_first(monkeypatch, given, added):
    given = given | {"DS_TRAIN_CACHE": "/kept"}
    monkeypatch.setattr(os, "environ", dict(given))
    set_default_environment()
    assert os.environ == given | added


@pytest.mark.parametrize("stated", [False, True])
def test_torchruns_one_thread_is_not_the_users_choice(tmp_path, stated):
    script = tmp_path / "rank.py"
    script.write_text(
        "import os\nfrom ds_train.distributed.launch import has_chosen_threads\n"
        "os.write(1, f'{os.environ[\"OMP_NUM_THREADS\"]}:{has_chosen_threads()} '.encode())"
    )
    variables = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
    variables |= {"OMP_NUM_THREADS": "1"} if stated else {}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    torchrun.append("--local-addr=127.0.0.1")
    done = subprocess.run([*torchrun, script], env=variables, capture_output=True, timeout=100)
    assert done.stdout.split() == [f"1:{stated}".encode()] * 2, done.stderr


def test_an_eager_run_does_not_load_the_compiler(tmp_path):
    program = (
        "import sys\nfrom ds_train.train import main\nmain(sys.argv[1:])\n"
        "sys.exit('torch._inductor.compile_fx' in sys.modules)"
    )
    settings = ["--recipe=lumina/tiny", "train.steps=1", "sample.prompts=[]", f"run.dir={tmp_path}"]
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(
        [sys.executable, "-c", program, *settings], env=variables, check=True, timeout=200
    )
