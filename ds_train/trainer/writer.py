"""Writes checkpoints while training goes on. One is written at a time, and shown by one rename."""

import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, get_args

from safetensors import safe_open
from torch import Tensor

from ds_train.checkpoint.format import (
    MANIFEST,
    MODEL_FILES,
    FileKind,
    Kind,
    Manifest,
    Slice,
    checkpoint_path,
    file_name,
    hidden,
)
from ds_train.checkpoint.integrity import CHECKSUMS, checksum
from ds_train.checkpoint.tensor_file import Entry, save_file
from ds_train.distributed.layout.hardware import has_host_memory_for
from ds_train.distributed.watchdog import Watchdog
from ds_train.errors import UserError, first_line
from ds_train.files import flush_to_disk, replacing

Slices = Mapping[Kind, Mapping[str, Slice]]
_POLL_SECONDS = 0.02


class CheckpointWriter:
    """Its thread makes no collective: each rank leaves a receipt, for which the first one waits."""

    def __init__(
        self,
        folder: Path,
        watchdog: Watchdog,
        save_files: Callable[[Path], None],
    ) -> None:
        self._folder, self._watchdog, self._ranks = folder, watchdog, watchdog.ranks
        self._save_files = save_files
        self._pending: tuple[Path, threading.Thread] | None = None
        self._base: tuple[Path, str] | None = None  # the latest such file, and its checksum
        self._staged_base: Path | None = None
        self.error: BaseException | None = None

    def stage_base(self, entries: Mapping[str, Entry]) -> None:
        """Writes this rank's base file ahead of the checkpoints, which all take it from there."""
        scratch = hidden(self._folder / "step-base")  # which the next start would clear away
        file = scratch / file_name("base", self._ranks.rank)
        with _writing(scratch, self._ranks.rank):
            scratch.mkdir(parents=True, exist_ok=True)
            self._base = file, save_file(entries, file, self._watchdog.mark_write)
        self._staged_base = file

    def drop_staged_base(self) -> None:
        if self._staged_base:
            with suppress(OSError):  # the last rank finds the folder empty
                self._staged_base.unlink()
                self._staged_base.parent.rmdir()

    def start(
        self,
        manifest: Manifest,
        slices: Slices,
        frozen: Set[str],
        reading: AbstractContextManager[None],
        copies: bool,
    ) -> bool:
        """Returns whether training may go on meanwhile, as what it changes has been copied."""
        path = checkpoint_path(self._folder, manifest.progress.step)
        scratch = hidden(path)
        with _writing(scratch, self._ranks.rank):
            scratch.mkdir(parents=True, exist_ok=True)
            if self._ranks.is_first:  # here, as a tokenizer cannot be shared with a thread
                (scratch / MANIFEST).write_text(manifest.model_dump_json(), encoding="utf-8")
                (scratch / MODEL_FILES).mkdir(exist_ok=True)
                self._save_files(scratch / MODEL_FILES)
                if not any((scratch / MODEL_FILES).iterdir()):
                    (scratch / MODEL_FILES).rmdir()
        held: dict[FileKind, dict[str, Tensor]] = {
            kind: {name: each.values for name, each in own.items()} for kind, own in slices.items()
        }
        if manifest.base:
            weights = held["weights"]
            held["base"] = {name: weights.pop(name) for name in manifest.base if name in weights}
        trained = [tensors for kind, tensors in held.items() if kind != "reference"]
        size = sum(each[name].nbytes for each in trained for name in each.keys() - frozen)
        # Better to wait for the disk than to be killed for the copy.
        copies = copies and has_host_memory_for(size, self._ranks.per_host)
        for tensors in trained if copies else ():
            changing = tensors.keys() - frozen
            tensors |= {name: tensors[name].to("cpu", copy=True) for name in changing}
        thread = threading.Thread(target=self._write, args=(path, held, reading), daemon=True)
        thread.start()
        self._pending = path, thread
        return copies

    def wait(self, timeout: float | None = None) -> Path | None:
        """For the checkpoint that is being written. Returns it, or raises what went wrong."""
        if (pending := self._pending) is None:
            return None
        path, thread = pending
        thread.join(timeout)
        if self.error:
            raise self.error
        return None if thread.is_alive() else path

    def finish(self, timeout: float | None = None) -> Path | None:
        """The same, but it returns each checkpoint only once."""
        if path := self.wait(timeout):
            self._pending = None
        return path

    def _write(
        self,
        path: Path,
        tensors: dict[FileKind, dict[str, Tensor]],
        reading: AbstractContextManager[None],
    ) -> None:
        scratch, rank = hidden(path), self._ranks.rank
        try:
            with _writing(scratch, rank), reading:
                sums = {}
                for kind in list(tensors):
                    file = scratch / file_name(kind, rank)
                    linked = self._link_base(file) if kind == "base" else None
                    sums[file.name] = linked or self._write_tensors(tensors.pop(kind), file)
                    if kind == "base" and not self._staged_base:
                        self._base = path / file.name, sums[file.name]
                with replacing(_receipt(scratch, rank)) as receipt:
                    receipt.write_text(json.dumps(sums))
                if self._ranks.is_first:
                    self._commit(scratch, path)
        except Exception as error:
            self.error = error

    def _write_tensors(self, tensors: dict[str, Tensor], file: Path) -> str:
        entries = {name: Entry.of(tensor) for name, tensor in tensors.items()}
        return save_file(entries, file, self._watchdog.mark_write)

    def _link_base(self, file: Path) -> str | None:
        """Returns its checksum, unless it has to be written."""
        if self._base:
            with suppress(OSError):  # the earlier one has gone, or the file system has no links
                file.hardlink_to(self._base[0])
                return self._base[1]
        if self._staged_base:
            with safe_open(self._staged_base, framework="pt") as staged:
                return self._write_tensors({n: staged.get_tensor(n) for n in staged.keys()}, file)  # noqa: SIM118
        return None

    def _commit(self, scratch: Path, path: Path) -> None:
        sums = {}
        for file in [scratch / MANIFEST, *(scratch / MODEL_FILES).rglob("*")]:
            flush_to_disk(file)
            self._watchdog.mark_write()
            if file.is_file():
                sums[file.relative_to(scratch).as_posix()] = checksum(file)
        receipts = {_receipt(scratch, rank) for rank in range(self._ranks.count)}
        while not receipts <= set(scratch.iterdir()):  # a network file system remembers a miss
            time.sleep(_POLL_SECONDS)
        for receipt in sorted(receipts):
            sums |= json.loads(receipt.read_text())
            receipt.unlink()
        (scratch / CHECKSUMS).write_text(json.dumps(sums, indent=1))
        for written in (scratch / CHECKSUMS, *scratch.glob(MODEL_FILES), scratch):
            flush_to_disk(written)
        scratch.rename(path)
        flush_to_disk(self._folder)


def _receipt(scratch: Path, rank: int) -> Path:
    return scratch / f".done-{rank}.json"


@contextmanager
def _writing(scratch: Path, rank: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kinds: tuple[Any, ...] = (*get_args(Kind), "base")
        for kind in kinds:  # to give a full disk room; other ranks may still be writing
            with suppress(OSError):
                (scratch / file_name(kind, rank)).unlink()
        raise UserError(
            f"cannot write {scratch}: {first_line(error)}. Earlier checkpoints are unharmed; "
            "make room and start again."
        ) from None
