"""`ds-train shards`: packs images, byte for byte, and their captions into shards."""

import io
import json
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from rich.console import Console
from rich.progress import track

from ds_train.data.captions import DEFAULT_FIELDS, decode_text, find_captions, in_utf8, parse_record
from ds_train.data.collect import IMAGE_KEYS, Entry, collect
from ds_train.data.images import is_image, upright_size
from ds_train.data.index import summarize_all
from ds_train.errors import SkipSample, UserError
from ds_train.files import known_encoding
from ds_train.processes import usable_cores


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


def pack(
    source: Path,
    out: Path,
    *,
    root: Path | None = None,
    lines: Lines = Lines.WHOLE,
    caption_key: str | None = None,
    shard_samples: int = 1000,
    encoding: str | None = None,
) -> Report:
    from ds_train.data.shard_writer import new_folder, write_shards  # imports torch

    try:
        known_encoding(encoding or "utf-8")
    except ValueError as error:
        raise UserError(f"--encoding: {error}") from None
    entries = collect(source, root)
    # Folders are usually sorted by subject, and training shuffles only a window of shards at once.
    random.Random(0).shuffle(entries)
    fields = (f"json.{caption_key}",) if caption_key else DEFAULT_FIELDS
    report = Report()

    def samples() -> Iterator[tuple[str, dict[str, bytes]]]:
        console = Console(stderr=True)
        for entry in track(entries, "Packing", console=console, disable=not console.is_terminal):
            try:
                files = _read(entry, lines, fields, encoding)
            except SkipSample as reason:
                report.skipped.append({"name": entry.name, "reason": str(reason)})
                continue
            label = re.sub(r"\W+", "-", entry.name.rpartition(".")[0])[-60:]
            yield f"{report.num_packed:08d}-{label}", files
            report.num_packed += 1
            report.num_blank += not files["txt"]
            report.num_multiline += entry.caption_file is not None and b"\n" in files["txt"]

    with new_folder(out) as scratch:
        write_shards(samples(), scratch, shard_samples)
        report.skipped.sort(key=lambda skip: skip["name"])
        if not report.num_packed:
            name, reason = report.skipped[0].values()
            lists = sorted(source.glob("*.jsonl"))
            hint = f" If {lists[0]} holds the captions, give it as the source." if lists else ""
            raise UserError(
                f"{source}: nothing could be packed. For instance, {name}: {reason}.{hint}"
            )
        if report.skipped:
            rows = "".join(json.dumps(skip) + "\n" for skip in report.skipped)
            (scratch / "skipped.jsonl").write_text(rows)
    report.num_shards = len(summarize_all(sorted(out.glob("*.tar")), usable_cores()))
    return report


def _read(
    entry: Entry, lines: Lines, fields: tuple[str, ...], encoding: str | None
) -> dict[str, bytes]:
    if entry.image is None and entry.caption_file:
        raise SkipSample("no image of a supported format lies beside this caption")
    if entry.image is None:
        raise SkipSample(f"it names no image under {', '.join(IMAGE_KEYS)}")
    if entry.caption_file is None and entry.record is None:
        raise SkipSample("no caption lies beside it, as a .txt or .json file of the same name")
    try:
        image = entry.image.read_bytes()
        record = entry.record or {}
        record = parse_record(record.read_bytes()) if isinstance(record, Path) else record
        text = entry.caption_file.read_bytes() if entry.caption_file else None
    except OSError as error:
        hint = " (paths start at --root)" if isinstance(entry.record, dict) else ""
        raise SkipSample(f"{error.filename}: {error.strerror}{hint}") from None
    if not is_image(entry.image.suffix) or upright_size(io.BytesIO(image)) == (0, 0):
        raise SkipSample("it is not a readable image")

    if text is not None and encoding:
        text = in_utf8({"txt": text}, encoding)["txt"]
    found = {"json": json.dumps(record).encode()} | ({} if text is None else {"txt": text})
    caption_field, captions = find_captions(found, fields)
    if caption_field == "txt" and text is not None and lines is not Lines.WHOLE:
        each = [line.strip() for line in decode_text(text, "txt").split("\n") if line.strip()]
        captions = (each if lines is Lines.EACH else each[:1]) or [""]
    if caption_field != DEFAULT_FIELDS[0]:  # in training, that key would outrank the chosen ones
        record = {key: value for key, value in record.items() if f"json.{key}" != DEFAULT_FIELDS[0]}
    return {
        entry.image.suffix[1:].lower(): image,
        "txt": captions[0].encode(),
        "json": json.dumps({"source": entry.name} | record | {"captions": captions}).encode(),
    }
