"""The commands, started as a user starts them."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from itertools import filterfalse
from pathlib import Path

import psutil
import pytest
from PIL import Image
from typer.testing import CliRunner

from ds_train.cli import app
from ds_train.distributed.launch import local_environments
from ds_train.processes import has_ended
from tests.helpers import ROOT, Run, image_bytes, read_lines

pytestmark = pytest.mark.timeout(250)
DS_TRAIN = [sys.executable, "-m", "ds_train"]
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


def run(command, folder, **environment):
    return subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env=os.environ | ON_CPU | environment,
        capture_output=True,
        text=True,
        timeout=200,
    )


def succeed(command, folder, **environment):
    result = run(command, folder, **environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_from_a_folder_of_images_to_samples(tmp_path):
    (tmp_path / "my pictures").mkdir()
    for color in ("red", "green", "blue"):
        (tmp_path / f"my pictures/{color}.png").write_bytes(image_bytes((40, 30), color=color))
        (tmp_path / f"my pictures/{color}.txt").write_text(color)
    assert "Packed 3 samples" in succeed([*DS_TRAIN, "shards", "my pictures", "shards"], tmp_path)

    overrides = ["data.sources=[{path: shards/}]", "train.steps=2", "sample.prompts=[]"]
    overrides.append("lora={rank: 2, allow_random_base: true}")
    output = succeed([*DS_TRAIN, "train", "lumina/tiny", *overrides, "--nproc", 2], tmp_path)
    assert output.count("ZeRO-3 (zero3.json) on 2 x CPU, fp32") == 1

    sample = [*DS_TRAIN, "sample", "runs/lumina-tiny", "--out", "out", "--prompt", "a: [red]"]
    options = ["--size", "24x16", "--solver", "dpm", "--negative-prompt", "a, b: {c"]
    assert "EMA weights" in succeed([*sample, *options, "sample.steps=3"], tmp_path)
    with contextlib.chdir(tmp_path):
        assert "raw weights" in CliRunner().invoke(app, [*sample[len(DS_TRAIN) :], "--raw"]).output
    assert Image.open(tmp_path / "out/0000.png").size == (24, 16)
    assert read_lines(tmp_path / "out/prompts.jsonl")[1] == {
        "number": 1,
        "prompt": "a: [red]",
        "file": "0001.png",
        "seed": 0,
        "checkpoint": "runs/lumina-tiny/checkpoints/step-00000002",
        "weights": "raw",
    }


def test_the_deepspeed_launcher_with_a_hostfile(tmp_path, small):
    (tmp_path / "hostfile").write_text("localhost slots=2\n")
    port = local_environments(1)[0]["MASTER_PORT"]
    launcher = [sys.executable, "-m", "deepspeed.launcher.runner", "--hostfile", "hostfile"]
    launcher += ["--no_ssh_check", "--master_addr", "127.0.0.1", "--master_port", port]
    rank = ["--module", "ds_train.train", "--recipe", "lumina/tiny", *small, "train.steps=2"]
    assert "on 2 x CPU" in succeed([*launcher, *rank], tmp_path)
    assert list(Run(tmp_path / "runs/lumina-tiny").curve("step")) == [1, 2]


def stop_once_training(commands, folder, number):
    """Signals the first command. Returns their statuses, and the processes that they had."""
    paths = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    parents = [
        psutil.Popen(c, cwd=folder, env=os.environ | ON_CPU | {"PATH": paths}) for c in commands
    ]
    try:
        metrics = folder / "runs/lumina-tiny/metrics.jsonl"
        while not (metrics.exists() and metrics.stat().st_size):
            assert all(parent.poll() is None for parent in parents)
            time.sleep(0.1)
    finally:
        started = [child for parent in parents for child in parent.children(recursive=True)]
        parents[0].send_signal(number)
        deadline = time.monotonic() + 30
        while (
            left := list(filterfalse(has_ended, parents + started))
        ) and time.monotonic() < deadline:
            time.sleep(0.1)
        for process in left:
            process.kill()
    stopped = Run(metrics.parent)
    assert not left and stopped.checkpoint.manifest.progress.step == stopped.curve("step")[-1]
    return [parent.wait() for parent in parents], started


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -9)])
def test_no_rank_or_worker_outlives_the_command(tmp_path, small, number, status):
    # Batches larger than a pipe holds, so that the workers are blocked when their rank ends.
    settings = ["train.steps=1e6", "data={workers: 1, resolutions: [64]}"]
    command = [*DS_TRAIN, "train", "lumina/tiny", *small, *settings, "--nproc", "2"]
    statuses, started = stop_once_training([command], tmp_path, number)
    assert statuses == [status] and len(started) == 6  # ranks, planners and workers


def test_the_script_for_hosts_without_ssh_trains_and_stops(tmp_path, small):
    (tmp_path / "hostfile").write_text("# both are here\n127.0.0.1 slots=1\n127.0.0.2 slots=1\n")
    port = f"MASTER_PORT={local_environments(1)[0]['MASTER_PORT']}"
    script = [ROOT / "launch/multinode.sh", "hostfile", "lumina/tiny", *small, "train.steps=1e6"]
    commands = [["env", port, f"NODE_RANK={host}", *script] for host in (1, 0)]
    assert stop_once_training(commands, tmp_path, signal.SIGUSR1)[0] == [0, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "lumina/tiny", "train.step=1"], "Did you mean 'train.steps'?"),
        (["train", "lumina/tny"], "Did you mean 'lumina/tiny'?"),
        (["shards", "nowhere", "out"], "nowhere does not exist"),
        (["sample", ".", "--prompt", "a"], "is not a checkpoint"),
    ],
)
def test_a_mistake_ends_with_status_2_and_one_line(tmp_path, arguments, message):
    result = run([*DS_TRAIN, *arguments], tmp_path)
    assert result.returncode == 2
    assert message in result.stderr and result.stderr.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_the_version_is_the_package_s(tmp_path):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert succeed([*DS_TRAIN, "--version"], tmp_path) == f"ds-train {version}\n"


def test_the_wheel_trains_outside_the_checkout_without_a_compiler(tmp_path):
    source, site, empty = (tmp_path / name for name in ("source", "site", "empty"))
    for folder in ("ds_train", "recipes", "ds_configs", "modalities"):
        shutil.copytree(ROOT / folder, source / folder)
    for file in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "constraints.txt"):
        shutil.copy(ROOT / file, source)
    succeed([sys.executable, "-m", "build", "--no-isolation", source], tmp_path)
    (wheel,) = source.glob("dist/*.whl")
    install = ["install", "--no-deps", "--no-index", "--target", site, wheel]
    succeed([sys.executable, "-m", "pip", *install], tmp_path)
    shutil.rmtree(source)
    empty.mkdir()

    isolated = {"PYTHONPATH": str(site), "PATH": str(empty), "HF_HUB_OFFLINE": "1"}
    listing = succeed([site / "bin/ds-train", "list"], empty, **isolated)
    assert str(site) in listing and "lumina/finetune" in listing and "zero3_hybrid" in listing
    succeed([site / "bin/ds-train", "train", "lumina/tiny", "train.steps=5"], empty, **isolated)
    assert Path(empty, "runs/lumina-tiny/samples/step-00000005.png").exists()


@pytest.mark.parametrize("variable", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "RANK"])
def test_ranks_of_another_launcher_do_not_each_train_alone(tmp_path, variable):
    result = run([*DS_TRAIN, "train", "lumina/tiny"], tmp_path, **{variable: "2"})
    assert result.returncode == 2 and f"{variable} is set, but not" in result.stderr
