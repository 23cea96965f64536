"""Reads the result files that evaluation jobs leave. docs/how-to/validate.md describes them."""

import logging
import math
import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ds_train.errors import UserError
from ds_train.files import read_text

logger = logging.getLogger(__name__)
MAX_BYTES = 16 * 2**20
_SECONDS_TO_WRITE = 60  # a file that stays broken for so long is not merely half-written
_NAME = re.compile(r"step_([0-9]{1,15})(?![0-9]).*\.json")
Results = dict[int, dict[str, float]]


class _Content(BaseModel):
    global_step: int | None = None
    results: dict[str, Any]


def read_results(path: Path, step: int) -> dict[str, float]:
    """`step` is the one in its name."""
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path}: it is larger than {MAX_BYTES // 2**20} MiB.")
    try:
        content = _Content.model_validate_json(read_text(path))
    except ValidationError as error:
        detail = error.errors()[0]
        problem = ": ".join([*map(str, detail["loc"]), detail["msg"]])
        example = f'{{"global_step": {step}, "results": {{"NAME": 0.5}}}}'
        raise UserError(f"{path}: {problem}. Write {example}.") from None
    if content.global_step not in (None, step):
        raise UserError(f"{path}: its global_step is {content.global_step}, and not {step}.")
    metrics = {}
    for name, value in _flattened(content.results):
        with suppress(TypeError, ValueError, OverflowError):  # a note, a list, or "N/A"
            if not isinstance(value, bool) and math.isfinite(number := float(value)):
                metrics[name] = number
    if not metrics:
        raise UserError(f"{path}: its results hold no number.")
    return metrics


def _flattened(results: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """lmms-eval's own files hold a mapping for each task, with names such as `accuracy,none`."""
    for task, value in results.items():
        if not isinstance(value, dict):
            yield task, value
            continue
        uses = Counter(name.partition(",")[0] for name in value)
        for name, figure in value.items():
            metric = name.partition(",")[0]
            if metric != "alias":
                yield f"{task}_{metric if uses[metric] == 1 else name.replace(',', '_')}", figure


@dataclass
class _File:
    step: int
    stamp: tuple[int, int]
    """Its modification time and its size."""
    metrics: dict[str, float] = field(default_factory=dict)
    problem: str | None = None
    """Until it has been reported."""
    read_at: float = field(default_factory=time.monotonic)


class ResultFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[Path, _File] = {}

    def set_aside_after(self, step: int) -> None:
        """Those steps run again, and their results were of other weights."""
        aside = self._folder / time.strftime("superseded-%Y%m%d-%H%M%S")
        later = [path for path, its_step in self._listed() if its_step > step]
        for path in later:
            aside.mkdir(exist_ok=True)
            path.rename(aside / path.name)
        if later:
            logger.info(f"{len(later):,} result file(s) after step {step:,} are now in {aside}.")

    def read(self, is_final: bool = False) -> Results:
        """All there are, by step. Where two files give the same figure, the newer one counts."""
        for path, step in self._listed():
            with suppress(OSError):  # it has been renamed or removed since it was listed
                self._refresh(path, step)
        results: Results = {}
        for _, file in sorted(self._files.items(), key=lambda item: (item[1].stamp[0], item[0])):
            if file.metrics:
                results.setdefault(file.step, {}).update(file.metrics)
            if file.problem and (is_final or time.monotonic() - file.read_at > _SECONDS_TO_WRITE):
                logger.info(f"Not logged: {file.problem}")
                file.problem = None
        return results

    def _refresh(self, path: Path, step: int) -> None:
        status = path.stat()
        stamp = status.st_mtime_ns, status.st_size
        if path in self._files and self._files[path].stamp == stamp:
            return
        file = self._files[path] = _File(step, stamp)
        try:
            file.metrics = read_results(path, step)
        except UserError as error:
            file.problem = str(error)

    def _listed(self) -> list[tuple[Path, int]]:
        matches = ((path, _NAME.fullmatch(path.name)) for path in self._folder.glob("step_*"))
        return [(path, int(match[1])) for path, match in matches if match]
