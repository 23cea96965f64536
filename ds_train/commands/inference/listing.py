"""The folder of `ds-train sample`: numbered outputs, and `prompts.jsonl`, which lists them."""

import fcntl
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from PIL import Image

from ds_train.data.records.images import open_image
from ds_train.data.records.messages import Message
from ds_train.data.samples import Visit
from ds_train.errors import UserError
from ds_train.evaluation.jobs import Job
from ds_train.files import replacing, try_lock
from ds_train.generation.prompts import CutAnswer, Output
from ds_train.previews import parts_of
from ds_train.redaction import without_secrets

LISTING = "prompts.jsonl"
Line = dict[str, Any]
_OURS = re.compile(rb'\Z|\{"(file": "[0-9]{4}|number": [0-9]+, "prompt")')
_TAKEN = re.compile(r"(?:grid-|\.claim-[0-9a-f]+-[0-9]+-)?([0-9]+)(?:-.*)?")


def inputs_of(job: Job, image_files: Sequence[str] = ()) -> Line:
    """A conversation is given whole only where the prompt and the system message are not all."""
    prompt, visit = job.case.prompt, job.visit
    line: Line = {"prompt": prompt.text}
    if prompt.system:
        line["system"] = prompt.system
    if len(prompt.messages) > 1 + bool(prompt.system):
        line["messages"] = [_stored(message) for message in prompt.messages]
    if prompt.messages and prompt.messages[-1].tools:
        line["tools"] = prompt.messages[-1].tools
    if images := image_files or job.case.image_fields:
        line["images"] = images
    return line | names_of(visit) if visit else line


def names_of(visit: Visit) -> Line:
    return {"shard": str(visit.shard), "key": without_secrets(visit.key)}


def _stored(message: Message) -> Line:
    calls = {"tool_calls": message.tool_calls} if message.tool_calls else {}
    return {"role": message.role, "content": message.content} | calls


class Listing:
    """One command's numbers in the folder."""

    def __init__(self, folder: Path, first: int, lines: Sequence[Line]) -> None:
        self.folder, self.first = folder, first
        self._lines = defaultdict[int, list[Line]](list)  # by position
        for line in lines:
            self._lines[line["number"] - first].append(line)

    def has(self, position: int) -> bool:
        files = [line["file"] for line in self._lines.get(position, ()) if "file" in line]
        return position in self._lines and all((self.folder / file).exists() for file in files)

    def add(
        self, position: int, head: Line, output: Output, tail: Line, texts_as_files: bool
    ) -> list[Line]:
        """A line for each of the output's parts, once its files are complete."""
        number, lines = self.first + position, []
        for name, part in parts_of(output).items():
            line, stem = {"number": number} | head, f"{number:04d}-{name}".removesuffix("-")
            if name:
                line["part"] = name
            if isinstance(part, str):
                line["answer"] = part
            if isinstance(part, CutAnswer):
                line["is_cut"] = True
            if texts_as_files or not isinstance(part, str):
                line["file"] = save_part(self.folder, stem, part)
            lines.append(line | tail)
        if position not in self._lines:  # otherwise only a file had gone
            with (self.folder / LISTING).open("ab", buffering=0) as file:
                file.write("".join(json.dumps(line) + "\n" for line in lines).encode())
        self._lines[position] = [_outputs_alone(line) for line in lines]
        return lines

    def read(self, position: int) -> Mapping[str, Image.Image | str]:
        """An output's parts, or none if it was skipped."""
        return {
            line.get("part", ""): line["answer"]
            if "answer" in line
            else open_image(self.folder / line["file"], "--out")
            for line in self._lines.get(position, ())
        }


def save_part(folder: Path, stem: str, part: Image.Image | str) -> str:
    name = f"{stem}.{'txt' if isinstance(part, str) else 'png'}"
    with replacing(folder / name) as scratch:
        if isinstance(part, str):
            scratch.write_text(part, encoding="utf-8")
        else:
            part.save(scratch)
    return name


@contextmanager
def claim_numbers(folder: Path, identity: str, count: int, remembers: bool) -> Iterator[Listing]:
    """Those after all that the folder holds, or those that the same command had when it stopped.

    An empty file's name holds the claim. Unless it `remembers`, that goes once the work is done.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        with (folder / LISTING).open("a+b") as file:
            with suppress(OSError):  # some clusters mount their disks without locks
                fcntl.flock(file, fcntl.LOCK_EX)
            lines = _complete_lines(folder / LISTING)
            if not (claim := next(folder.glob(f".claim-{identity}-*"), None)):
                names = (_TAKEN.fullmatch(path.stem) for path in folder.iterdir())
                taken = [int(name[1]) for name in names if name] + [n["number"] for n in lines]
                first = max(taken, default=-1) + 1
                claim = folder / f".claim-{identity}-{first}-{first + count - 1}"
            if try_lock(stack.enter_context(claim.open("a")).fileno()) is False:
                raise UserError(f"the same command is already writing to {folder}. Wait for it.")
        first = int(claim.name.split("-")[2])
        yield Listing(folder, first, [n for n in lines if first <= n["number"] < first + count])
        if not remembers:
            claim.unlink()


def _complete_lines(path: Path) -> list[Line]:
    """It drops a last line that a kill or a full disk has cut short."""
    lines, size = [], 0
    with path.open("rb") as file:
        if not _OURS.match(file.readline()):
            raise UserError(
                f"{path} was not written by ds-train sample. Give --out another folder."
            )
        file.seek(0)
        for number, text in enumerate(file, start=1):
            try:
                line = json.loads(text) if text.strip() else {}
            except ValueError:
                if text.endswith(b"\n"):
                    raise UserError(
                        f"{path}:{number}: this is not JSON. Remove the line."
                    ) from None
                os.truncate(path, size)
                break
            size += len(text)
            if "number" in line:
                lines.append(_outputs_alone(line))
            if not text.endswith(b"\n"):
                with path.open("ab") as end:
                    end.write(b"\n")
    return lines


def _outputs_alone(line: Line) -> Line:
    return {key: line[key] for key in ("number", "part", "answer", "file") if key in line}
