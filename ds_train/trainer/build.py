"""From an opened run to its Trainer: the layout, the encoders, the engine and the weights."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from ds_train.checkpoint.weights import Weights
from ds_train.data.loader import Step
from ds_train.distributed import devices
from ds_train.distributed.choice import Choice
from ds_train.distributed.engine import build_engine
from ds_train.distributed.internals import Engine
from ds_train.distributed.layout.hardware import GIB
from ds_train.distributed.layout.tuner import Tuner
from ds_train.distributed.layout.workload import Workload
from ds_train.distributed.state import ShardedState
from ds_train.distributed.watchdog import Watchdog
from ds_train.errors import UserError
from ds_train.families import load_family
from ds_train.family import EncoderUse
from ds_train.trainer.checkpointer import Checkpointer
from ds_train.trainer.data import encoder_use
from ds_train.trainer.disk import DiskEstimate
from ds_train.trainer.run import Run
from ds_train.trainer.run_folder import RunFolder
from ds_train.trainer.summary import (
    describe_choice,
    describe_savings,
    describe_training,
    labelled,
    log_lines,
)
from ds_train.trainer.trainer import Trainer

logger = logging.getLogger(__name__)


def build_trainer(run: Run, watchdog: Watchdog, recipe_path: Path | None = None) -> Trainer:
    """`recipe_path` is the file that the user named. Collective."""
    recipe, data = run.recipe, run.data
    watchdog.enter("choosing the layout", is_timed=False)
    use = encoder_use(recipe, [*data.sources, *data.validation])
    workload = Workload(data.planner, data.survey, recipe.train, run.last_step, use)
    tuner = Tuner(run.family, partial(load_family, recipe, run.files), run.zero, workload, watchdog)
    log_lines(describe_choice(tuner.reasons))
    with tuner.advising():
        batches = _start_loading(run, watchdog, tuner.choice, use)
        engine, state = _build_model(run, watchdog, tuner.choice)
        has_room_for_timed = _check_disk(run, watchdog, state)
        weights = _load_weights(run, watchdog, state)

    folder = RunFolder(recipe, run.start, run.lease, recipe_path) if run.lease else None
    if folder and run.start.progress.step >= run.last_step:
        folder.record_settings()
    watchdog.gather(None)  # a logger may take long to connect
    checkpointer = Checkpointer(run, state, watchdog, has_room_for_timed)
    if state.quantized and run.start.progress.step < run.last_step:
        watchdog.enter("saving the unquantized weights", is_timed=False)
        checkpointer.keep_originals(weights)
        watchdog.gather(None)
    del weights  # and with them their files
    if watchdog.ranks.device.type == "cpu":  # only now, so that what building took is given back
        devices.reuse_freed_memory()
    return Trainer(run, watchdog, tuner, batches, engine, state, checkpointer, folder)


def _start_loading(run: Run, watchdog: Watchdog, choice: Choice, use: EncoderUse) -> Iterator[Step]:
    recipe, device = run.recipe, watchdog.ranks.device
    watchdog.enter("loading the encoders", is_timed=False)
    devices.use_precision(run.precision)
    if recipe.train.deterministic:
        devices.use_deterministic_kernels()
    if choice.caches_encoders:
        use = replace(use, cache_bytes=recipe.data.encoder_cache_gib * GIB)
    run.family.load_encoders_for(use, device, devices.encoder_dtype(run.precision))
    kernels = choice.kernels(recipe.train, device, run.precision)
    # The workers fork here. Forked later, they would keep the first values of all state that lies
    # on the host, such as an offloaded optimizer's, as a second copy.
    batches = run.data.steps(run.start.progress, run.last_step, choice.micro_batch_tokens, kernels)
    watchdog.gather(None)  # collectives have a timeout, and loading has none
    return batches


def _build_model(run: Run, watchdog: Watchdog, choice: Choice) -> tuple[Engine, ShardedState]:
    recipe, ranks, zero = run.recipe, watchdog.ranks, run.zero.named(choice.deepspeed)
    watchdog.enter("connecting and building the model")
    ranks.connect(recipe.data.workers)
    config = zero.for_deepspeed(
        run.precision, ranks.count, ranks.per_host, choice.keeps_gathered, choice.compile
    )
    engine = build_engine(run.family, config, choice)
    engine.register_forward_pre_hook(watchdog.mark)
    state = ShardedState(engine, ranks, recipe.ema.decay, bool(recipe.preference))
    hardware = f"{ranks.count} x {devices.device_name(ranks.device)}, {run.precision}"
    layout = f"ZeRO-{zero.stage_on(ranks.count)} ({zero.path.name}) on {hardware}"
    layout += describe_savings(recipe, choice.experts)
    sizes = state.numel(state.trained), state.numel(state.shapes)
    log_lines(describe_training(recipe, *sizes, layout, run.last_step))
    return engine, state


def _check_disk(run: Run, watchdog: Watchdog, state: ShardedState) -> bool:
    """Returns whether there is room for timed checkpoints too."""
    stored = state.frozen - set(run.start.published_tensors(state.shapes, state.frozen))
    sizes = (
        state.numel(state.trained),
        state.numel(stored) * devices.DTYPES[run.precision].itemsize,
    )
    disk = DiskEstimate.of(run.recipe, *sizes, run.data.planner, run.start.progress, run.last_step)
    refusal, has_timed = watchdog.gather([disk.refusal, disk.has_timed])[0]
    if refusal:
        raise UserError(refusal)
    if disk.remaining:
        logger.info(labelled("Disk", disk.describe()))
    return has_timed


def _load_weights(run: Run, watchdog: Watchdog, state: ShardedState) -> Weights:
    start = run.start
    watchdog.enter("reading the weights", is_timed=False)
    if start.checkpoint:
        start.check_shapes(state.shapes)
        log_lines(start.describe_resuming())
        state.restore(checkpoint := start.whole_checkpoint())
        return checkpoint.read("weights")
    weights, notes = start.initial_weights(state.shapes, state.parameters, state.frozen)
    log_lines(notes)
    state.load("weights", weights)
    return weights
