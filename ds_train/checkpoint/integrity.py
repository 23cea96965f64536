"""Whether a checkpoint is as it was written."""

import hashlib
import json
from pathlib import Path

from ds_train.checkpoint.format import MANIFEST, Checkpoint, Damaged, FileKind, file_name
from ds_train.checkpoint.weights import open_weight_file
from ds_train.errors import UserError

CHECKSUMS = "checksums.json"


def checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def damaged_files(checkpoint: Checkpoint, with_optimizer: bool, share: slice) -> list[str]:
    """Those that are missing or have changed, among this `share` of its files."""
    try:
        sums = recorded_checksums(checkpoint)
    except Damaged:
        return [CHECKSUMS]
    names = [name for name in sums if with_optimizer or not name.startswith("exp_avg")]
    return [name for name in names[share] if not _is_intact(checkpoint.path / name, sums[name])]


def recorded_checksums(checkpoint: Checkpoint) -> dict[str, str | None]:
    """By file. Where none were kept, its tensors can only be seen to be all there."""
    path, manifest = checkpoint.path, checkpoint.manifest
    if not (path / CHECKSUMS).exists():
        ranks = sorted({rank for slices in manifest.slices.values() for rank, _, _ in slices})
        kinds: list[FileKind] = [*manifest.kinds, "base"] if manifest.base else [*manifest.kinds]
        return dict.fromkeys(file_name(kind, rank) for kind in kinds for rank in ranks)
    try:
        sums = json.loads((path / CHECKSUMS).read_bytes())
        return {MANIFEST: sums[MANIFEST], **sums}
    except (ValueError, LookupError, TypeError):
        raise Damaged(f"{path / CHECKSUMS} is damaged.") from None


def _is_intact(file: Path, expected: str | None) -> bool:
    try:
        if expected is None:
            open_weight_file(file)
        return expected is None or checksum(file) == expected
    except PermissionError:
        raise
    except (OSError, UserError):
        return False
