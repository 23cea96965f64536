"""The files of a run, which the first rank alone writes. See docs/reference/formats.md."""

import json
import logging
import math
import os
import re
import shutil
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from PIL import ImageOps

from ds_train.checkpoint.format import oldest_first, remove_partial_checkpoints
from ds_train.data.samples import Skipped
from ds_train.distributed.watchdog import Watchdog
from ds_train.errors import UserError
from ds_train.files import read_text, replacing, unused_path
from ds_train.generation.prompts import Output, Prompt
from ds_train.previews import Captioned, captioned, image_grid, save_grid
from ds_train.recipe.schema import Recipe
from ds_train.redaction import redacted
from ds_train.trainer.lease import JOB, Lease
from ds_train.trainer.loggers import Loggers
from ds_train.trainer.start.point import StartingPoint, preview_stem

logger = logging.getLogger(__name__)
RUN_FOLDER_VERSION = 1
_HEADER = "# ds_train run folder, format"
_LOGS = ("metrics.jsonl", "skipped.jsonl")
_VALIDATION, _EVALUATION, BAD_STEPS = "validation.jsonl", "evaluation.jsonl", "bad_steps.jsonl"
_EVALUATED = "lmms_eval/"
_RECIPE, _CHANGES = "recipe.yaml", "changes.jsonl"
_UNTRIED = "# No step has run with this recipe yet.\n"
_OPTIONAL_LOGS = (_VALIDATION, _EVALUATION, BAD_STEPS)
_FOLDERS = ("tensorboard", "samples", "exports", "eval_results", "profile", "wandb")
_SECONDS_TO_APPEAR = 30
_PROGRESS = ("epoch", "samples", "tokens", "skipped", "updates")
_THUMBNAIL = 192
_SPEED = ("_seconds", "_per_second", "mfu", "_gib")


def check_run_folder(path: Path) -> None:
    """Refuses a folder in which a run would overwrite files that it did not write."""
    if path.exists() and not path.is_dir():
        raise UserError(f"run.dir: {path} is a file. Set run.dir to a folder.")
    recipe = path / _RECIPE
    version = re.match(rf"{_HEADER} (\d+)", read_text(recipe)) if recipe.is_file() else None
    if version and int(version[1]) > RUN_FOLDER_VERSION:
        raise UserError(f"run.dir: {path} has run folder format {version[1]}. Upgrade ds_train.")
    patterns = (_RECIPE, _CHANGES, *_LOGS, *_OPTIONAL_LOGS, "samples/step-*", "exports/step-*")
    taken = [file for pattern in patterns for file in path.glob(pattern)]
    if taken and not version and not any(path.glob("checkpoints/step-*/manifest.json")):
        raise UserError(
            f"run.dir: {taken[0]} was not written by ds_train, and would be overwritten. "
            "Set run.dir to another folder."
        )


def claim_run_folder(recipe: Recipe, watchdog: Watchdog) -> Lease | None:
    """For the first rank, after checking that every rank sees the same folder. Collective."""
    path, lease = recipe.run.path, None
    if watchdog.ranks.is_first:
        lease = Lease(path)
        remove_partial_checkpoints(path / "checkpoints")
        if not ((path / _RECIPE).exists() or oldest_first(path / "checkpoints")):
            _write_recipe(path, redacted(recipe.model_dump(mode="json")), _UNTRIED)
    file = path / JOB
    token = watchdog.gather(lease and lease.text)[0]
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while not (is_shared := file.is_file() and file.read_text() == token):
        if time.monotonic() > deadline:
            break
        time.sleep(0.2)
        for folder in reversed(file.absolute().parents):
            with suppress(OSError):  # a network file system remembers a miss, until this
                os.scandir(folder).close()
    answers = enumerate(watchdog.gather(None if is_shared else socket.gethostname()))
    if apart := [f"rank {rank} on {host}" for rank, host in answers if host]:
        raise UserError(
            f"run.dir: {apart[0]} does not share {path.absolute()} with rank 0. Put it on a disk "
            "that every host sees."
        )
    return lease


def _write_recipe(folder: Path, values: Mapping[str, Any], remark: str = "") -> None:
    with replacing(folder / _RECIPE) as scratch:
        text = f"{_HEADER} {RUN_FOLDER_VERSION}\n{remark}{_as_yaml(values)}"
        scratch.write_text(text, encoding="utf-8")


def _as_yaml(values: Mapping[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _set_aside_earlier_run(path: Path) -> None:
    """One that has no checkpoint to resume from. Its files would pass for the new run's."""
    metrics = path / "metrics.jsonl"
    if not ((metrics.exists() and metrics.stat().st_size) or any(path.glob("exports/step-*"))):
        return
    aside = unused_path(path, "earlier-")
    aside.mkdir()
    shutil.copyfile(path / _RECIPE, aside / _RECIPE)
    for name in (*_FOLDERS, _CHANGES, *_OPTIONAL_LOGS, *reversed(_LOGS)):
        with suppress(FileNotFoundError):
            (path / name).rename(aside / name)
    logger.info(
        f"{path} had no checkpoint to resume from. The earlier run's files are now in {aside}."
    )


class RunFolder:
    def __init__(
        self,
        recipe: Recipe,
        start: StartingPoint,
        lease: Lease,
        given_recipe: Path | None,
    ) -> None:
        self.path, self._start, self._lease = recipe.run.path, start, lease
        values = recipe.model_dump(mode="json")
        is_given = given_recipe and given_recipe.resolve() == (self.path / _RECIPE).resolve()
        # Writing it would then remove the secrets that the same command needs to resume.
        self._spares_recipe = is_given and redacted(values) != values
        if start.checkpoint is None:
            _set_aside_earlier_run(self.path)
            if not self._spares_recipe:
                _write_recipe(self.path, start.recipe, _UNTRIED)
        resumed_step = start.progress.step
        self._first_step = first_step = resumed_step + 1 if resumed_step else 0  # validation's 0
        for name in (*_LOGS, *_OPTIONAL_LOGS, _CHANGES):
            if name in _LOGS or (self.path / name).exists():
                is_owed = name == _VALIDATION and start.owes_validation
                _rewind(self.path / name, resumed_step if is_owed else first_step)
        self._evaluated: dict[int, dict[str, float]] = {}
        if (self.path / _EVALUATION).exists():
            for row in map(json.loads, read_text(self.path / _EVALUATION).splitlines()):
                self._evaluated.setdefault(row.pop("step"), {}).update(row)
        self._loggers = Loggers(recipe, start.recipe, first_step)

    def record_settings(self) -> None:
        """Once a step has run with them, or none is left to run."""
        start = self._start
        if not self._spares_recipe:
            _write_recipe(self.path, start.recipe)
        self._loggers.add_text("recipe", self._first_step, _as_yaml(start.recipe))
        if start.changes:
            with replacing(self.path / _CHANGES) as scratch:
                lines = (f"{change.model_dump_json()}\n" for change in start.changes)
                scratch.write_text("".join(lines), encoding="utf-8")
            listing = "".join(f"step {change.step}: {change}\n" for change in start.changes)
            self._loggers.add_text("changes", self._first_step, listing)

    def log(
        self, step: int, line: Mapping[str, float], skipped: Sequence[tuple[int, Skipped]]
    ) -> None:
        self._lease.check()
        self._append("metrics.jsonl", [{"step": step} | _finite(line)])
        self.log_skipped(skipped)
        self._loggers.add_scalars(step, {_board_tag(name): value for name, value in line.items()})

    def log_skipped(self, skipped: Sequence[tuple[int, Skipped]]) -> None:
        self._append("skipped.jsonl", [{"step": at} | skip.as_line() for at, skip in skipped])

    def log_bad_step(self, step: int, record: Mapping[str, Any]) -> None:
        self._append(BAD_STEPS, [{"step": step, **record}])

    def log_validation(
        self, step: int, line: Mapping[str, float], skipped: Sequence[Skipped]
    ) -> None:
        self._append(_VALIDATION, [{"step": step} | _finite(line)])
        self.log_skipped([(step, skip) for skip in skipped])
        self._loggers.add_scalars(step, {f"validation/{name}": v for name, v in line.items()})

    def log_evaluation(self, step: int, results: Mapping[str, float]) -> dict[str, float]:
        """Logs those that no start of this run has logged, and returns them."""
        known = self._evaluated.setdefault(step, {})
        new = {name: v for name, v in results.items() if known.get(_EVALUATED + name) != v}
        if line := {_EVALUATED + name: value for name, value in new.items()}:
            known |= line
            self._loggers.add_scalars(step, line)
            for later, its_line in sorted(self._evaluated.items()):
                if later > step:
                    self._loggers.restore_scalars(
                        later, {t: its_line[t] for t in line if t in its_line}
                    )
            self._append(_EVALUATION, [{"step": step, **line}])
        return new

    def add_answers(
        self, step: int, examples: Sequence[tuple[Prompt, str]], answers: Sequence[Output]
    ) -> None:
        """What the model answered to validation questions, beside what it should have."""
        path = self.path / "samples" / f"validation-{step:08d}"
        path.parent.mkdir(exist_ok=True)
        text, captions, images = "", [], []
        for (prompt, expected), answer in zip(examples, answers, strict=True):
            text += f"Question: {prompt.text}\nExpected: {expected}\nModel:    {answer}\n\n"
            if prompt.image:
                captions.append(str(answer))
                images.append(ImageOps.contain(prompt.image, (_THUMBNAIL, _THUMBNAIL)))
        path.with_suffix(".txt").write_text(text, encoding="utf-8")
        grid = image_grid(captions, images) if images else None
        if grid:
            grid.save(path.with_suffix(".png"))
        self._loggers.show("validation/answers", step, grid, text)

    def add_generated(self, step: int, source: str, shown: Sequence[Captioned]) -> None:
        """What the model made of a validation source, beside what it should have."""
        # Its name may hold dots, of which only the last is taken for a suffix.
        grid, text = save_grid(self.path / "samples" / f"generated-{step:08d}-{source}.png", shown)
        self._loggers.show(f"validation/generated/{source}", step, grid, text)

    def add_preview(self, step: int, prompts: Sequence[Prompt], outputs: Sequence[Output]) -> Path:
        path = preview_stem(self.path, step)
        grid, text = save_grid(path, captioned(prompts, outputs))
        self._loggers.show("samples", step, grid, text)
        return path.with_suffix(".png" if grid else ".txt")

    def close(self) -> None:
        self._loggers.close()

    def _append(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        with (self.path / name).open("a") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def _finite(line: Mapping[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in line.items()}


def _board_tag(name: str) -> str:
    """TensorBoard groups its charts by what precedes the slash."""
    if "/" in name:
        return name
    if name == "loss":
        return "loss/total"
    if name.endswith(_SPEED):
        return f"speed/{name}"
    return f"progress/{name}" if name in _PROGRESS else f"train/{name}"


def _rewind(log: Path, first_step: int) -> None:
    """Drops the lines of the steps that will be run again, and a line that a kill cut short."""
    with replacing(log) as scratch, scratch.open("wb") as kept, log.open("a+b") as lines:
        lines.seek(0)
        for line in lines:
            try:
                if json.loads(line)["step"] < first_step:
                    kept.write(line.rstrip() + b"\n")
            except ValueError:
                continue
