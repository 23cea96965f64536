"""Writes checkpoints while training goes on. One is written at a time, and shown by one rename."""

import json
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, get_args

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ds_train.checkpoint import format as checkpoint
from ds_train.checkpoint.format import MANIFEST, MODEL_FILES, FileKind, Kind, Manifest, Piece
from ds_train.distributed.integrity import CHECKSUMS, checksum
from ds_train.distributed.layout.hardware import has_host_memory_for
from ds_train.distributed.ranks import Ranks
from ds_train.errors import UserError, first_line
from ds_train.files import flush_to_disk, replacing

Pieces = Mapping[Kind, Mapping[str, Piece]]
_POLL_SECONDS = 0.02


class Saver:
    """Its thread makes no collective: each rank leaves a receipt, for which the first one waits."""

    def __init__(
        self,
        folder: Path,
        ranks: Ranks,
        in_background: bool,
        save_files: Callable[[Path], None],
        on_saved: Callable[[Path], None],
    ) -> None:
        self._folder, self._ranks, self._in_background = folder, ranks, in_background
        self._save_files, self._on_saved = save_files, on_saved
        self._pending: tuple[Path, threading.Thread] | None = None
        self._error: BaseException | None = None
        self._base: tuple[Path, str] | None = None  # the latest such file, and its checksum

    def save(self, manifest: Manifest, pieces: Pieces, frozen: Set[str]) -> None:
        """Frozen parameters need no copy, as training leaves them alone. Collective."""
        self.finish()
        path = checkpoint.checkpoint_path(self._folder, manifest.progress.step)
        scratch, text = checkpoint.hidden(path), self._with_slices(manifest, pieces["weights"])
        with _writing(scratch, self._ranks.rank):
            scratch.mkdir(parents=True, exist_ok=True)
            if self._ranks.is_first:  # here, as a tokenizer cannot be shared with a thread
                (scratch / MANIFEST).write_text(text, encoding="utf-8")
                (scratch / MODEL_FILES).mkdir()
                self._save_files(scratch / MODEL_FILES)
                if not any((scratch / MODEL_FILES).iterdir()):
                    (scratch / MODEL_FILES).rmdir()
        held: dict[FileKind, dict[str, Tensor]] = {
            kind: {name: piece.values for name, piece in own.items()}
            for kind, own in pieces.items()
        }
        if manifest.base:
            weights = held["weights"]
            held["base"] = {name: weights.pop(name) for name in manifest.base if name in weights}
        size = sum(each[name].nbytes for each in held.values() for name in each.keys() - frozen)
        # Better to wait for the disk than to be killed for the copy.
        in_background = self._in_background and has_host_memory_for(size, self._ranks.per_host)
        for tensors in held.values() if in_background else ():
            changing = tensors.keys() - frozen
            tensors |= {name: tensors[name].to("cpu", copy=True) for name in changing}
        self._pending = path, threading.Thread(target=self._write, args=(path, held), daemon=True)
        self._pending[1].start()
        if not in_background:
            self.finish()

    def finish(self, timeout: float | None = None) -> None:
        """Waits for the checkpoint that is being written, and raises what went wrong with it."""
        if self._pending is None:
            return
        path, thread = self._pending
        thread.join(timeout)
        if thread.is_alive():
            return
        self._pending = None
        if self._error:
            raise self._error
        self._on_saved(path)

    def wait_until_shown(self, seconds: float) -> None:
        """For a rank that has failed. Once it tells the others, they end in mid-write."""
        deadline = time.monotonic() + seconds
        while self._pending and not self._error and time.monotonic() < deadline:
            if self._pending[0] in checkpoint.oldest_first(self._folder):
                return
            time.sleep(_POLL_SECONDS)

    def _with_slices(self, manifest: Manifest, weights: Mapping[str, Piece]) -> str:
        mine = {name: (piece.start, len(piece.values)) for name, piece in weights.items()}
        slices = defaultdict(list)
        for rank, of_rank in enumerate(self._ranks.gather(mine)):
            for name, (start, length) in of_rank.items():
                slices[name].append((rank, start, length))
        return manifest.model_copy(update={"slices": dict(slices)}).model_dump_json()

    def _write(self, path: Path, tensors: dict[FileKind, dict[str, Tensor]]) -> None:
        scratch, rank = checkpoint.hidden(path), self._ranks.rank
        try:
            with _writing(scratch, rank):
                sums = {}
                for kind in list(tensors):
                    file = scratch / checkpoint.file_name(kind, rank)
                    linked = self._link_base(file) if kind == "base" else None
                    sums[file.name] = linked or _write_tensors(tensors.pop(kind), file)
                    if kind == "base":
                        self._base = path / file.name, sums[file.name]
                with replacing(_receipt(scratch, rank)) as receipt:
                    receipt.write_text(json.dumps(sums))
                if self._ranks.is_first:
                    self._commit(scratch, path)
        except Exception as error:
            self._error = error

    def _link_base(self, file: Path) -> str | None:
        """Returns its checksum, unless it has to be written."""
        if self._base:
            with suppress(OSError):  # the earlier one has gone, or the file system has no links
                file.hardlink_to(self._base[0])
                return self._base[1]
        return None

    def _commit(self, scratch: Path, path: Path) -> None:
        sums = {}
        for file in [scratch / MANIFEST, *(scratch / MODEL_FILES).rglob("*")]:
            flush_to_disk(file)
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


def _write_tensors(tensors: dict[str, Tensor], file: Path) -> str:
    save_file(tensors, file)
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors leaves it private
    flush_to_disk(file)
    return checksum(file)


def _receipt(scratch: Path, rank: int) -> Path:
    return scratch / f".done-{rank}.json"


@contextmanager
def _writing(scratch: Path, rank: int) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        kinds: tuple[Any, ...] = (*get_args(Kind), "base")
        for kind in kinds:  # to give a full disk room; other ranks may still be writing
            with suppress(OSError):
                (scratch / checkpoint.file_name(kind, rank)).unlink()
        raise UserError(
            f"cannot write {scratch}: {first_line(error)}. Earlier checkpoints are unharmed; "
            "make room and start again."
        ) from None
