"""Makes test data, and runs real ranks."""

import io
import json
import math
import multiprocessing
import os
import sys
import tarfile
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from ds_train.distributed.launch import local_environments
from ds_train.distributed.trainable import add_adapters

ROOT = Path(__file__).parent.parent
TIMEOUT = 150

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.preloaded"])


def image_bytes(size=(8, 8), format="PNG", color="red", mode="RGB", **options):
    buffer = io.BytesIO()
    Image.new(mode, size, color).save(buffer, format, **options)
    return buffer.getvalue()


def write_tar(path, files):
    """`files` maps names to bytes or text, or lists such pairs."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, content in files.items() if isinstance(files, dict) else files:
            data = content.encode() if isinstance(content, str) else content
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
    return path


def write_image_shards(folder, sizes, prefix="s"):
    number = 0
    for shard, count in enumerate(sizes):
        files = {}
        for _ in range(count):
            size = (12 + number * 7 % 40, 12 + number * 11 % 40)
            color = (number * 37 % 256, number * 91 % 256, number * 13 % 256)
            captions = [f"picture {number}", "a picture " + "of something " * (number % 4)]
            files[f"{prefix}{number:04d}.bmp"] = image_bytes(size, "BMP", color)
            files[f"{prefix}{number:04d}.json"] = json.dumps({"captions": captions})
            number += 1
        write_tar(folder / f"{shard:03d}.tar", files)
    return folder


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def shards_of(path, processes=1, **keys):
    from ds_train.data.shards import open_shards
    from ds_train.data.sources.caching import Builders
    from ds_train.recipe.data_schema import TrainingSource

    return open_shards(TrainingSource(path=str(path), **keys), Builders(processes, start=0.5))


def visits_of(path, **keys):
    from ds_train.data.shards import OpenShard

    return [visit for shard in shards_of(path, **keys) for visit in OpenShard(shard)]


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@dataclass
class Outcome:
    status: int
    output: str


def start_ranks(count, function, *arguments, log, gpu=False):
    shared = dict(os.environ, OMP_NUM_THREADS="1")
    if not gpu:  # bit-exactness is promised on the CPU, and a GPU host may have too few devices
        shared |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    context = multiprocessing.get_context("spawn") if gpu or _has_gpu() else _FORKS
    ranks = [
        context.Process(target=_rank_main, args=(shared | environment, log, function, arguments))
        for environment in local_environments(count)
    ]
    for rank in ranks:
        rank.start()
    return ranks


def run_ranks(count, function, *arguments, gpu=False, patient=False):
    """Ends all ranks when one fails, as a launcher does, or at the timeout.

    A `patient` launcher first lets the ranks that remain say why.
    """
    with tempfile.NamedTemporaryFile("r") as log:
        ranks = start_ranks(count, function, *arguments, log=log.name, gpu=gpu)
        deadline = time.monotonic() + TIMEOUT
        try:
            while True:
                statuses = [rank.exitcode for rank in ranks]
                has_failed = any(statuses) and (
                    not patient or "error: " in Path(log.name).read_text()
                )
                if has_failed or None not in statuses:
                    return Outcome(max(filter(None, statuses), default=0), log.read())
                assert time.monotonic() < deadline, f"the ranks hang:\n{log.read()}"
                time.sleep(0.02)
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()


def _has_gpu():
    import torch

    return torch.cuda.is_available()


def _rank_main(environment, log, function, arguments):
    os.environ.update(environment)
    with Path(log).open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)
    multiprocessing.set_start_method("fork", force=True)  # for the loader, as in a real rank
    import torch

    torch.set_num_threads(1)
    function(*arguments)


@dataclass
class Run:
    path: Path
    output: str = ""

    @property
    def metrics(self):
        return read_lines(self.path / "metrics.jsonl")

    def curve(self, name="loss"):
        return np.array([line[name] for line in self.metrics], dtype=float)

    @property
    def checkpoint(self):
        from ds_train.checkpoint.format import Checkpoint

        return Checkpoint.find(self.path)

    def tensors(self, kind="weights"):
        return {name: tensor.read() for name, tensor in self.checkpoint.read(kind).items()}


def try_training(path, *overrides, ranks=1, recipe="lumina/tiny", gpu=False):
    from ds_train.train import main

    arguments = ["--recipe", str(recipe), *overrides, f"run.dir={path}"]
    return run_ranks(ranks, main, arguments, gpu=gpu)


def train(path, *overrides, **options):
    outcome = try_training(path, *overrides, **options)
    assert outcome.status == 0, outcome.output
    return Run(Path(path), outcome.output)


def kill_after_step_3(path, *overrides, log, recipe="lumina/tiny"):
    from ds_train.train import main

    arguments = ["--recipe", recipe, *overrides, "checkpoint.every=3", f"run.dir={path}"]
    (rank,) = start_ranks(1, main, arguments, log=log)
    while rank.is_alive() and not (path / "checkpoints/step-00000003").exists():
        time.sleep(0.01)
    rank.kill()
    rank.join()


def refusal(path, *overrides, **options):
    """The message of a run that must end as a user's mistake does."""
    outcome = try_training(path, *overrides, **options)
    assert outcome.status == 2, outcome.output
    assert "Traceback" not in outcome.output
    return outcome.output[outcome.output.index("error: ") :]


def zero_config(folder, base="zero3", **settings):
    """An override for a bundled config that keeps no parameter gathered, however small."""
    config = json.loads((ROOT / "ds_configs" / f"{base}.json").read_text())
    if config["zero_optimization"]["stage"] == 3:
        config["zero_optimization"] |= {
            "stage3_param_persistence_threshold": 0,
            "stage3_max_reuse_distance": 0,
            "enable_sanity_checks": True,
        }
    config["zero_optimization"] |= settings.pop("zero_optimization", {})
    path = folder / f"{base}-test.json"
    path.write_text(json.dumps(config | settings))
    return f"deepspeed={path}"


def assert_same_state(first, second, kinds=("weights", "ema", "exp_avg", "exp_avg_sq"), atol=0):
    import torch

    for kind in kinds:
        tensors = first.tensors(kind)
        assert tensors
        torch.testing.assert_close(tensors, second.tensors(kind), rtol=0, atol=atol)


def build_family(*overrides, recipe="lumina/tiny"):
    from ds_train.families import load_family, load_recipe

    return load_family(load_recipe(str(recipe), overrides))


def build_planner(family):
    from ds_train.data.dataset import open_sources
    from ds_train.data.planner import Planner

    sources = open_sources(family.recipe.data, measurer=family)
    return Planner(family.recipe, sources, family.cost)


def export(run, out, *overrides, **settings):
    from ds_train.commands.export import command
    from ds_train.recipe.option_schema import ExportSection

    command.export(Path(run), out, ExportSection(**settings), overrides)
    return out


def sample(run, texts, image, out, ema, overrides):
    from ds_train.commands.inference import sample as command

    request = command.Request(texts, images=[image] if image else [])
    command.sample([run], request, out, ema, overrides)


def decoded(decoding, serve):
    """What one decoding gives, when it has the model to itself."""
    from ds_train.generation.batching import run_batched

    (output,) = run_batched([decoding], serve, 1, math.inf)
    return output


def trained_model(run):
    """The family and the raw model of a run, with its adapters as the engine ran them."""
    import torch

    from ds_train.checkpoint.weights import stored_tensors
    from ds_train.commands.trained import Trained
    from ds_train.families import load_family

    trained = Trained.open(Path(run), [], wants_ema=False)
    family = load_family(trained.recipe, trained.files)
    family.load_encoders(torch.device("cpu"), torch.float32)
    model, weights = family.build_model(), trained.checkpoint.model_weights(False)
    if trained.recipe.lora:
        add_adapters(model, family, trained.recipe.lora)
    for name, tensor in stored_tensors(model).items():
        tensor.data = weights[name].read()
    return family, model.eval().requires_grad_(False)
