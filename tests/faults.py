"""Starts runs in which one rank meets a fault at a chosen moment."""

import os
import resource
import signal
import threading
import time
from pathlib import Path

import torch

from tests.helpers import Run, run_ranks


def train_with(fault, path, *overrides, ranks=2, recipe="lumina/tiny", patient=True, gpu=False):
    """`fault` is one of the functions below and its arguments. Returns the status and the run."""
    arguments = ["--recipe", str(recipe), *overrides, f"run.dir={path}"]
    outcome = run_ranks(ranks, _main, fault, arguments, patient=patient, gpu=gpu)
    return outcome.status, Run(Path(path), outcome.output)


def _main(fault, arguments):
    from ds_train.train import main

    fault[0](*fault[1:])
    main(arguments)


def _before(owner, name, action):
    original = getattr(owner, name)

    def wrapped(*arguments, **keywords):
        action(*arguments)
        return original(*arguments, **keywords)

    setattr(owner, name, wrapped)


def _during_steps(rank, steps, action):
    from ds_train.trainer.trainer import Trainer

    def act(trainer, *_):
        if trainer.ranks.rank == rank and trainer.progress.step + 1 in steps:
            action(trainer)

    _before(Trainer, "train_step", act)


def all_of(*faults):
    for inject, *arguments in filter(None, faults):
        inject(*arguments)


def kill_soon(rank, step, seconds):
    """At any instant of that step or of the next, which it does not get past."""
    timer = threading.Timer(seconds, lambda: os.kill(os.getpid(), signal.SIGKILL))
    _during_steps(rank, [step], lambda _: timer.start())
    _during_steps(rank, [step + 2], _for_ever)


def signal_at(rank, step, number):
    """As a scheduler sends it: to the rank and to its workers."""

    def send(_):
        import subprocess

        import psutil

        processes = [psutil.Process(), *psutil.Process().children()]
        subprocess.run(["kill", f"-{int(number)}", *(str(each.pid) for each in processes)])

    _during_steps(rank, [step], send)


def stop_file_at(step):
    _during_steps(0, [step], lambda trainer: (trainer.recipe.run.path / "STOP").touch())


def freeze_at(rank, step):
    """It gives no sign of life, and its connections stay open, as when its network is down."""
    _during_steps(rank, [step], lambda _: os.kill(os.getpid(), signal.SIGSTOP))


def hang_at(rank, step):
    _during_steps(rank, [step], lambda trainer: _before(trainer.family, "prepare", _for_ever))


def defect_at(rank, step):
    """While the first rank is slow to write the checkpoint before it."""
    from ds_train.trainer import writer

    _before(writer, "save_file", lambda *_: time.sleep(0.8 * (os.environ["RANK"] == "0")))
    _during_steps(rank, [step], lambda _: {}["no such key"])


def error_in(rank, step, stage, error=None):
    """On that rank alone, so that the others wait for it in a collective."""

    def fail(*_):
        raise error or OSError("a passing fault")

    from ds_train.trainer.callbacks.validator import Validator

    def arm(trainer):
        owner, name = {
            "forward": (trainer.family, "losses"),
            "backward": (trainer.engine, "backward"),
            "update": (trainer.state, "update_ema"),
            "validation": (Validator, "measure"),
            "preview": (trainer.family, "generate_share"),
        }[stage]
        _before(owner, name, fail)

    _during_steps(rank, [step], arm)


def kill_workers_at(rank, step):
    """After they have filled their pipes, so that one dies in the middle of a message."""

    def kill(_):
        import psutil

        time.sleep(1)
        for worker in psutil.Process().children():
            worker.kill()
            # Or a quick step could end before the worker has. The rank still reaps it.
            os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)

    _during_steps(rank, [step], kill)


def move_at(step, path, elsewhere):
    _during_steps(0, [step], lambda _: path.rename(elsewhere))


def slow_disk(rank, seconds):
    """Each piece of a checkpoint takes so long."""
    from ds_train.checkpoint import tensor_file

    def slowly(*arguments, original=tensor_file.safetensors_bytes):
        for piece in original(*arguments):
            time.sleep(seconds)
            yield piece

    if os.environ["RANK"] == str(rank):
        tensor_file.safetensors_bytes = slowly


def kill_while_indexing(rank):
    from ds_train.trainer.data import TrainingData

    def kill(_data, _family, watchdog, *_):
        assert not watchdog._status.is_timed, "indexing may take any time"
        time.sleep(1)  # for the others to hear of its phase
        os.kill(os.getpid(), signal.SIGKILL)

    if os.environ["RANK"] == str(rank):
        _before(TrainingData, "__init__", kill)


def second_job_at(step):
    """As when this one was suspended for long, where locks do nothing."""
    _during_steps(0, [step], lambda trainer: (trainer.recipe.run.path / ".job").write_text("new"))


def _for_ever(*_):
    time.sleep(1000)


def full_disk_at(rank, step):
    def limit(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    _during_steps(rank, [step], limit)


def short_of_host_memory(rank):
    """That rank's checkpoints must then be whole as soon as it has saved them."""
    from ds_train.distributed.layout import hardware
    from ds_train.trainer.trainer import Trainer

    def after(trainer):
        original(trainer)
        assert trainer.checkpointer.writer.wait(timeout=0) is None

    if os.environ["RANK"] == str(rank):
        hardware.host_memory = lambda: 2**20
        original, Trainer.save_checkpoint = Trainer.save_checkpoint, after


def kill_while_saving(rank, step):
    from ds_train.trainer import writer

    def kill(_, file, __):
        is_now = os.environ["RANK"] == str(rank) and f"{step:08d}" in str(file)
        if is_now and "exp_avg_sq" in file.name:
            os.kill(os.getpid(), signal.SIGKILL)

    _before(writer, "save_file", kill)


def nan_at(rank, steps, where):
    """In the first sample's loss, as an infinite loss with finite gradients, or in one gradient."""

    def spoil(trainer):
        family, original = trainer.family, type(trainer.family).losses

        def losses(model, inputs):
            del family.losses
            if where == "sample":
                inputs.noise[0] = torch.nan
            if where == "gradient":
                layer = model.module.final_layer.linear
                handle = layer.register_forward_hook(lambda *call: hooked(handle, *call))
            result = original(family, model, inputs)
            if where == "loss":
                result.sums.update({term: total + torch.inf for term, total in result.sums.items()})
            return result

        def hooked(handle, layer, _, output):
            handle.remove()
            return output + (0 * layer.bias.sum()).sqrt() * 0

        family.losses = losses

    _during_steps(rank, steps, spoil)
