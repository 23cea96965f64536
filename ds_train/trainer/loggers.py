"""Where a run's metrics, images and texts are shown: TensorBoard, and Weights & Biases."""

import html
import logging
import os
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image
from torch.utils.tensorboard import SummaryWriter

from ds_train.errors import first_line
from ds_train.files import read_text, replacing
from ds_train.recipe.option_schema import WandbSection
from ds_train.recipe.schema import Recipe

logger = logging.getLogger(__name__)
_SECONDS_TO_LOG_IN = 60


class Loggers:
    def __init__(self, recipe: Recipe, values: dict[str, Any], first_step: int) -> None:
        """What TensorBoard holds from `first_step` on is dropped, as those steps run again."""
        self._writer = SummaryWriter(recipe.run.path / "tensorboard", purge_step=first_step)
        self._wandb = None
        if recipe.log.wandb:
            self._wandb = WandbRun(recipe.log.wandb, recipe.run.path, values, first_step > 0)

    def add_text(self, tag: str, step: int, text: str) -> None:
        """For TensorBoard alone."""
        self._writer.add_text(tag, _verbatim(text), step)
        self._writer.flush()

    def add_scalars(self, step: int, metrics: Mapping[str, float]) -> None:
        self.restore_scalars(step, metrics)
        if self._wandb:
            self._wandb.add_scalars(step, metrics)

    def restore_scalars(self, step: int, metrics: Mapping[str, float]) -> None:
        """For TensorBoard alone, which drops a chart's later points when it gets an earlier one."""
        for tag, value in metrics.items():
            self._writer.add_scalar(tag, value, step)
        self._writer.flush()

    def show(self, tag: str, step: int, grid: Image | None, text: str) -> None:
        if grid:
            self._writer.add_image(tag, np.asarray(grid), step, dataformats="HWC")
        if text:
            self._writer.add_text(tag, _verbatim(text), step)
        self._writer.flush()
        if self._wandb:
            self._wandb.show(tag, step, grid, text)

    def close(self) -> None:
        self._writer.close()
        if self._wandb:
            self._wandb.close()


class WandbRun:
    """Training outlives it: a failure here is reported once, and ends only this log."""

    def __init__(self, settings: WandbSection, path: Path, recipe: Any, is_resuming: bool) -> None:
        if settings.offline:
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._wandb = wandb
        self._run: Any = None
        arguments: dict[str, Any] = {
            "project": settings.project,
            "entity": settings.entity,
            "name": settings.name or path.resolve().name,
            "id": _run_id(path / "wandb" / "run-id", is_resuming),
            "dir": path,
            "config": recipe,
            "allow_val_change": True,
            # Capturing the console would take the terminal from the progress bar.
            "settings": {"console": "off", "quiet": True, "login_timeout": _SECONDS_TO_LOG_IN},
        }
        with self._surviving(), _without_arguments():
            self._run = None if settings.offline else self._connect(arguments)
            self._run = self._run or wandb.init(mode="offline", **arguments)
            # Its own step may only rise, which a resumed run's and a late result's do not.
            self._run.define_metric("step", hidden=True)
            self._run.define_metric("*", step_metric="step")

    def add_scalars(self, step: int, metrics: Mapping[str, float]) -> None:
        self._log(step, lambda: metrics)

    def show(self, tag: str, step: int, grid: Image | None, text: str) -> None:
        if grid:
            self._log(step, lambda: {tag: self._wandb.Image(grid)})
        if text:
            page = f"<pre>{html.escape(text)}</pre>"
            self._log(step, lambda: {f"{tag}/text": self._wandb.Html(page)})

    def close(self) -> None:
        if self._run:
            with self._surviving():
                self._run.finish()
        with suppress(Exception):  # left to the exit, a dead service would print a traceback
            self._wandb.teardown()

    def _connect(self, arguments: dict[str, Any]) -> Any:
        try:
            return self._wandb.init(resume="allow", **arguments)
        except self._wandb.Error as error:
            logger.info(
                f"Weights & Biases logs offline, for 'wandb sync' to upload: {first_line(error)}"
            )
            return None

    def _log(self, step: int, values: Callable[[], Mapping[str, Any]]) -> None:
        if self._run:
            with self._surviving():
                self._run.log({**values(), "step": step})

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # its service is another process, which may have been killed
            self._run = None
            logger.info(f"Training goes on without Weights & Biases: {first_line(error)}")


@contextmanager
def _without_arguments() -> Iterator[None]:
    """Weights & Biases would upload the command line, whose overrides may hold secrets."""
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        yield
    finally:
        sys.argv = arguments


def _run_id(file: Path, is_resuming: bool) -> str:
    if not (is_resuming and file.is_file()):
        with replacing(file) as scratch:
            scratch.write_text(f"{uuid.uuid4().hex[:12]}\n")
    return read_text(file).strip()


def _verbatim(text: str) -> str:
    """Indented, so that TensorBoard shows it as text and not as Markdown."""
    return "".join(f"    {line}\n" for line in text.splitlines())
