"""`ds-train shards`: packs images, byte for byte, and their text into shards."""

import json
import random
import re
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import TypeVar

from rich.console import Console
from rich.progress import track

from ds_train.errors import UserError
from ds_train.output import new_folder
from ds_train.processes import usable_cores
from ds_train.recipe.data_schema import Source
from ds_train.recipe.validation import validate
from ds_train.redaction import without_secrets
from ds_train.terminal import only_warnings

T = TypeVar("T")
R = TypeVar("R")
_READ_AHEAD = 4  # samples per worker, which bounds the memory


class Lines(StrEnum):
    """What the lines of a caption file are."""

    WHOLE = "whole"
    FIRST = "first"
    EACH = "each"


@dataclass
class Report:
    num_packed: int = 0
    num_shards: int = 0
    num_multiline: int = 0
    num_blank: int = 0
    skipped: list[dict[str, str]] = field(default_factory=list)
    layout: str | None = None
    """How a folder of images was read."""


def pack(
    source: Path,
    out: Path,
    *,
    root: Path | None = None,
    lines: Lines = Lines.WHOLE,
    caption_key: str | None = None,
    shard_samples: int = 1000,
    encoding: str | None = None,
    layout: str = "auto",
    split: str | None = None,
    workers: int | None = None,
) -> Report:
    # These import pyarrow and torch, which the command line's help does without.
    from ds_train.commands.shards.source import find_samples
    from ds_train.data.index import index_job
    from ds_train.data.records.captions import DEFAULT_FIELDS
    from ds_train.data.sources.caching import Builders
    from ds_train.data.sources.folders.entries import CaptionOptions
    from ds_train.data.sources.shard_writer import write_shards
    from ds_train.data.sources.tar import TarReader

    keys = {"path": str(source), "root": root and str(root), "lines": str(lines)}
    keys |= {"encoding": encoding, "layout": layout, "split": split}
    section = validate(Source, keys, lambda key: f"--{key[0]}")
    fields = (f"json.{caption_key}",) if caption_key else DEFAULT_FIELDS
    workers = workers or usable_cores()
    with only_warnings():  # the report has what they say, with this command's flags
        found = find_samples(section, CaptionOptions(lines, encoding, fields), workers)
    # A table may be sorted by subject, and training shuffles only a window of shards at once.
    random.Random(0).shuffle(found.visits)
    report = Report()
    for listing in found.listings:
        report.layout = listing.layout
        report.num_multiline += len(listing.multiline())
        report.skipped += [{"name": name, "reason": reason} for name, reason in listing.strays()]

    def samples(
        results: Iterable[tuple[str, dict[str, bytes] | str]],
    ) -> Iterator[tuple[str, dict[str, bytes]]]:
        console, total = Console(stderr=True), len(found.visits)
        shown = track(results, "Packing", total, console=console, disable=not console.is_terminal)
        for name, files in shown:
            if isinstance(files, str):
                report.skipped.append({"name": name, "reason": files})
                continue
            label = re.sub(r"\W+", "-", name.rpartition(".")[0])[-60:]
            yield f"{report.num_packed:08d}-{label}", files
            report.num_packed += 1
            report.num_blank += files.get("txt") == b""

    with (
        new_folder(out) as scratch,
        closing(_in_order(found.read, found.visits, workers)) as results,
    ):
        write_shards(samples(results), scratch, shard_samples)
        hidden = ({k: without_secrets(v) for k, v in skip.items()} for skip in report.skipped)
        report.skipped = sorted(hidden, key=lambda skip: skip["name"])
        if not report.num_packed:
            name, reason = report.skipped[0].values()
            raise UserError(
                f"{source}: nothing could be packed. For instance, {name}: {reason}.{found.hint}"
            )
        if report.skipped:
            rows = "".join(json.dumps(skip) + "\n" for skip in report.skipped)
            (scratch / "skipped.jsonl").write_text(rows)
    jobs = [index_job(TarReader(shard)) for shard in sorted(out.glob("*.tar"))]
    Builders(workers).build(jobs)
    report.num_shards = len(jobs)
    return report


def _in_order(
    function: Callable[[T], R], items: Iterable[T], workers: int
) -> Generator[R, None, None]:
    """Unlike `Executor.map`, never runs far ahead of a slow consumer."""
    if workers == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= _READ_AHEAD * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
