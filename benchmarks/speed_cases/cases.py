"""What each case runs on both sides."""

import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from speed_cases import sizes
from speed_cases.recipes import Recipes
from speed_cases.timing import FOLDER, Command, Failure

DS_TRAIN = (sys.executable, "-m", "ds_train")


class Sides(NamedTuple):
    ours: Command
    baseline: Command


@dataclass
class Commands:
    """Prepares a case's files when it is asked for its commands."""

    recipes: Recipes
    overrides: list[str]

    def ours(self, recipe: Path, compiled: bool = True) -> Command:
        compiling = ["train.compile=true"] * (compiled and self.recipes.sizes.device == "cuda")
        settings = (f"run.dir={FOLDER}", *compiling, *self.overrides)
        return (*DS_TRAIN, "train", str(recipe), "--nproc=1", *settings)

    def against(self, module: str, recipe: Path, compiled: bool = True) -> Sides:
        return Sides(self.ours(recipe, compiled), _module(module, str(recipe), FOLDER))

    def cached(self, recipe: Path) -> Path:
        folder = recipe.with_name(f"{recipe.stem}-cache")
        command = [*DS_TRAIN, "cache", str(recipe), str(folder)]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise Failure(f"ds-train cache failed:\n{done.stderr}")
        return folder / "recipe.yaml"

    def engine(self) -> Sides:
        return self.against("engine", self.recipes.write("engine", self.recipes.engine()), False)

    @cached_property
    def _lumina(self) -> Path:
        recipes, size = self.recipes, self.recipes.sizes.lumina
        return recipes.write("lumina", recipes.lumina(recipes.lumina_weights("lumina", size), size))

    def lumina(self) -> Sides:
        return self.against("lumina", self._lumina)

    def lumina_cached(self) -> Sides:
        return self.lumina()._replace(ours=self.ours(self.cached(self._lumina)))

    def nanovlm(self) -> Sides:
        return self.against("nanovlm", self.recipes.write("nanovlm", self.recipes.nanovlm()))

    def llada2(self) -> Sides:
        return self.against("llada2", self.recipes.write("llada2", self.recipes.llada2()))

    def llada2_block_fill(self) -> Sides:
        """The published 8 samples a step, which are about as long as one that is filled."""
        train = {"batch_size": 8, "micro_batch_tokens": 4096}
        recipe = self.recipes.write(
            "block-fill", self.recipes.llada2(), diffusion={"fill": "block"}, train=train
        )
        return self.llada2()._replace(ours=self.ours(recipe))

    def unified(self) -> Sides:
        recipe = self.recipes.unified("unified", self.recipes.sizes.unified)
        return self.against("unified", self.recipes.write("unified", recipe))

    def loader(self) -> Sides:
        recipe = str(self.recipes.write("loader", self.recipes.loader()))
        ours = _module("loader", "ours", recipe, FOLDER, *self.overrides)
        return Sides(ours, _module("loader", "webdataset", recipe, FOLDER))

    @cached_property
    def _lumina_2b(self) -> Path:
        return self.recipes.lumina_weights("lumina-2b", sizes.LUMINA_2B)

    def lumina_lora(self) -> Command:
        recipe = self.recipes.lumina(self._lumina_2b, replace(sizes.LUMINA_2B, batch_size=2), 32)
        sections = {"lora": {"rank": 16}, "optimizer": {"lr": 1e-4, "eps": 1e-8}}
        file = self.recipes.write("lumina-lora", recipe, **sections, log={"every": 5})
        return self.ours(self.cached(file))

    def lumina_full(self) -> Command:
        recipe = self.recipes.lumina(self._lumina_2b, replace(sizes.LUMINA_2B, side=1024), 32)
        # One picture at a time: the weights, their moments and the EMA leave about 25 GB.
        train = {"micro_batch_tokens": 4352, "activation_checkpointing": "selective"}
        return self.ours(self.cached(self.recipes.write("lumina-full", recipe, train=train)))

    def unified_full(self) -> Command:
        recipe = self.recipes.unified("unified-full", sizes.UNIFIED_2B, 16)
        train = {"micro_batch_tokens": 16_384, "activation_checkpointing": "selective"}
        return self.ours(self.cached(self.recipes.write("unified-full", recipe, train=train)))


class Case(NamedTuple):
    sides: Callable[[Commands], Sides]
    unit: str
    has_same_loss: bool = True
    note: str = ""


class Target(NamedTuple):
    """A figure of ours alone, on a GPU."""

    command: Callable[[Commands], Command]
    title: str


CASES = {
    "engine": Case(Commands.engine, "tokens"),
    "lumina": Case(Commands.lumina, "samples"),
    "lumina-cached": Case(Commands.lumina_cached, "samples"),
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
    return (sys.executable, "-m", f"speed_cases.{name}", *arguments)
