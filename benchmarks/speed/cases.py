"""What each case runs on both sides."""

import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.speed import sizes
from benchmarks.speed.recipes import Recipes
from benchmarks.speed.timing import AUTO_LAYOUT, DS_TRAIN, FOLDER, Command, Failure

EAGER = "train.compile=false"  # where the baseline runs our own model, and the engine is on trial
DREAMBOOTH_RANK = 4
TORCHRUN = (
    *(sys.executable, "-m", "torch.distributed.run"),
    *("--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={sizes.RANKS}"),
)


class Sides(NamedTuple):
    ours: Command
    baseline: Command


@dataclass
class Commands:
    """Prepares a case's files when it is asked for its commands."""

    recipes: Recipes
    overrides: list[str]

    def ours(self, recipe: Path, *settings: str, ranks: int = 1) -> Command:
        settings = (f"run.dir={FOLDER}", *settings, *self.overrides)
        return (*DS_TRAIN, "train", str(recipe), f"--nproc={ranks}", *settings)

    def family(self, recipe: Path) -> Command:
        """On a GPU, with the layout settings that the full-size recipes ship with."""
        return self.ours(recipe, *(AUTO_LAYOUT if self.recipes.sizes.is_for_gpu else ()))

    def against(self, module: str, recipe: Path) -> Sides:
        return Sides(self.family(recipe), _module(module, str(recipe), FOLDER))

    def cached(self, recipe: Path) -> Path:
        folder = recipe.with_name(f"{recipe.stem}-cache")
        command = [*DS_TRAIN, "cache", str(recipe), str(folder)]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise Failure(f"ds-train cache failed:\n{done.stderr}")
        return folder / "recipe.yaml"

    def engine(self) -> Sides:
        recipe = self.recipes.write("engine", self.recipes.engine())
        return Sides(self.ours(recipe, EAGER), _module("engine", str(recipe), FOLDER))

    def data_parallel(self, baseline: str, config: str) -> Sides:
        recipe = self.recipes.write("data-parallel", self.recipes.data_parallel())
        ours = self.ours(recipe, EAGER, f"deepspeed={config}", ranks=sizes.RANKS)
        theirs = (
            *TORCHRUN,
            "--module",
            "benchmarks.speed.baselines.data_parallel",
            baseline,
            str(recipe),
            FOLDER,
        )
        return Sides(*(("env", "OMP_NUM_THREADS=1", *command) for command in (ours, theirs)))

    @cached_property
    def _lumina(self) -> Path:
        return self.recipes.write("lumina", self.recipes.lumina())

    def lumina(self) -> Sides:
        return self.against("lumina", self._lumina)

    def lumina_cached(self) -> Sides:
        return self.lumina()._replace(ours=self.family(self.cached(self._lumina)))

    def dreambooth(self, has_captions: bool = False) -> Sides:
        name = "dreambooth-captions" if has_captions else "dreambooth"
        sized = self.recipes.dreambooth(name, has_captions)
        recipe = self.recipes.write_bundled(name, "lumina/lora", sized)
        rank = DREAMBOOTH_RANK // self.recipes.sizes.dreambooth.shrink
        return Sides(self.ours(recipe), _module("dreambooth", str(recipe), FOLDER, str(rank)))

    def nanovlm(self) -> Sides:
        return self.against("nanovlm", self.recipes.write("nanovlm", self.recipes.nanovlm()))

    def llada2(self) -> Sides:
        return self.against("llada2", self.recipes.write("llada2", self.recipes.llada2()))

    def llada2_block_fill(self) -> Sides:
        """The published 8 samples a step, which are about as long as a padded one."""
        train = {"batch_size": 8, "micro_batch_tokens": 4096}
        recipe = self.recipes.write(
            "block-fill", self.recipes.llada2(), diffusion={"fill": "block"}, train=train
        )
        return self.llada2()._replace(ours=self.family(recipe))

    def unified(self) -> Sides:
        return self.against("unified", self.recipes.write("unified", self.recipes.unified()))

    def loader(self) -> Sides:
        recipe = str(self.recipes.write("loader", self.recipes.loader()))
        ours = _module("loader", "ours", recipe, FOLDER, *self.overrides)
        return Sides(ours, _module("loader", "webdataset", recipe, FOLDER))

    @cached_property
    def _lumina_2b(self) -> Path:
        return self.recipes.lumina_weights("lumina-2b", self.recipes.sizes.lumina_2b)

    def lumina_lora(self) -> Command:
        size = replace(self.recipes.sizes.lumina_2b, batch_size=2)
        sized = self.recipes.sized_lumina(self._lumina_2b, size, 32)
        # More steps, as each is a tenth of the recipe's, and so short a run would not be compiled.
        sections = {"train": {"steps": 20_000}, "log": {"every": 5}}
        file = self.recipes.write_bundled("lumina-lora", "lumina/lora", sized, **sections)
        return self.ours(self.cached(file))

    def lumina_full(self) -> Command:
        size = self.recipes.sizes.lumina_2b
        sized = self.recipes.sized_lumina(self._lumina_2b, replace(size, side=2 * size.side), 32)
        file = self.recipes.write_bundled("lumina-full", "lumina/finetune", sized)
        return self.ours(self.cached(file))

    def unified_full(self) -> Command:
        sized = self.recipes.sized_unified("unified-full", self.recipes.sizes.unified_2b, 16)
        file = self.recipes.write_bundled("unified-full", "bagel/pretrain", sized)
        return self.ours(self.cached(file))


class Case(NamedTuple):
    sides: Callable[[Commands], Sides]
    unit: str
    has_same_loss: bool = True
    note: str = ""
    ranks: int = 1


def _data_parallel(baseline: str, config: str) -> Case:
    sides = partial(Commands.data_parallel, baseline=baseline, config=config)
    return Case(sides, "tokens", ranks=sizes.RANKS)


class Target(NamedTuple):
    """A figure of ours alone, on a GPU."""

    command: Callable[[Commands], Command]
    title: str


CASES = {
    "engine": Case(Commands.engine, "tokens"),
    "fsdp2": _data_parallel("fsdp2", "zero3"),
    "fsdp2-no-sync": _data_parallel("fsdp2-no-sync", "zero3"),
    "ddp": _data_parallel("ddp", "auto"),
    "lumina": Case(Commands.lumina, "samples"),
    "lumina-cached": Case(Commands.lumina_cached, "samples"),
    "dreambooth": Case(Commands.dreambooth, "samples", False, "each with its own defaults"),
    "dreambooth-captions": Case(
        partial(Commands.dreambooth, has_captions=True), "samples", False, "likewise, with captions"
    ),
    "nanovlm": Case(Commands.nanovlm, "tokens"),
    "llada2": Case(Commands.llada2, "samples"),
    "llada2-block-fill": Case(Commands.llada2_block_fill, "samples", False, "another objective"),
    "unified": Case(Commands.unified, "tokens"),
    "loader": Case(Commands.loader, "samples", False, "no model"),
}
TARGETS = {
    "lumina-lora": Target(Commands.lumina_lora, "Lumina 2.6B, rank 16, 512 px, batch 2, cached"),
    "lumina-full": Target(Commands.lumina_full, "Lumina 2.6B, 1024 px, batch 8, cached"),
    "unified-full": Target(Commands.unified_full, "BAGEL of 2B, 65,536 tokens a step, cached"),
}


def _module(name: str, *arguments: str) -> Command:
    return (sys.executable, "-m", f"benchmarks.speed.baselines.{name}", *arguments)
