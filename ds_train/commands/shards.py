"""`ds-train shards`: packs images, byte for byte, and their text into shards."""

import io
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
from typing import TYPE_CHECKING, TypeVar

from rich.console import Console
from rich.progress import track

from ds_train.data.index import summarize_all
from ds_train.data.records.captions import DEFAULT_FIELDS
from ds_train.data.records.entries import Entry, Wording, text_files
from ds_train.data.records.images import upright_size
from ds_train.errors import SkipSample, UserError
from ds_train.files import known_encoding
from ds_train.processes import usable_cores

if TYPE_CHECKING:
    from ds_train.data.pack_sources import Item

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
    """How a folder of pictures was read."""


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
    workers: int | None = None,
) -> Report:
    from ds_train.data.pack_sources import entry_of, find_items  # imports pyarrow
    from ds_train.data.shard_writer import new_folder, write_shards  # imports torch

    try:
        known_encoding(encoding or "utf-8")
    except ValueError as error:
        raise UserError(f"--encoding: {error}") from None
    found = find_items(source, root, layout, encoding)
    # Folders are usually sorted by subject, and training shuffles only a window of shards at once.
    random.Random(0).shuffle(found.items)
    wording = Wording(lines, encoding, (f"json.{caption_key}",) if caption_key else DEFAULT_FIELDS)
    report, workers = Report(layout=found.layout), workers or usable_cores()
    report.skipped += [{"name": entry.name, "reason": entry.problem} for entry in found.left_out]

    def read(item: "Item") -> tuple[Entry, dict[str, bytes] | str]:
        entry = entry_of(item)
        try:
            return entry, _read(entry, wording, "" if found.layout else " (paths start at --root)")
        except SkipSample as reason:
            return entry, str(reason)

    def samples(
        results: Iterable[tuple[Entry, dict[str, bytes] | str]],
    ) -> Iterator[tuple[str, dict[str, bytes]]]:
        console, total = Console(stderr=True), len(found.items)
        shown = track(results, "Packing", total, console=console, disable=not console.is_terminal)
        for entry, files in shown:
            if isinstance(files, str):
                report.skipped.append({"name": entry.name, "reason": files})
                continue
            label = re.sub(r"\W+", "-", entry.name.rpartition(".")[0])[-60:]
            yield f"{report.num_packed:08d}-{label}", files
            report.num_packed += 1
            if (caption := files.get("txt")) is not None:
                report.num_blank += not caption
                report.num_multiline += entry.caption_file is not None and b"\n" in caption

    with new_folder(out) as scratch, closing(_in_order(read, found.items, workers)) as results:
        write_shards(samples(results), scratch, shard_samples)
        report.skipped.sort(key=lambda skip: skip["name"])
        if not report.num_packed:
            name, reason = report.skipped[0].values()
            raise UserError(
                f"{source}: nothing could be packed. For instance, {name}: {reason}.{found.hint}"
            )
        if report.skipped:
            rows = "".join(json.dumps(skip) + "\n" for skip in report.skipped)
            (scratch / "skipped.jsonl").write_text(rows)
    report.num_shards = len(summarize_all(sorted(out.glob("*.tar")), workers))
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


def _read(entry: Entry, wording: Wording, hint: str) -> dict[str, bytes]:
    files = {}
    for name, picture in () if entry.problem else entry.pictures.items():
        try:
            files[name] = picture if isinstance(picture, bytes) else picture.read_bytes()
        except OSError as error:
            raise SkipSample(f"{error.filename}: {error.strerror}{hint}") from None
        if upright_size(io.BytesIO(files[name])) == (0, 0):
            subject = "it" if len(entry.pictures) == 1 else f"its .{name} file"
            raise SkipSample(f"{subject} is not a readable image")
    return files | text_files(entry, wording, needs_caption=True)
