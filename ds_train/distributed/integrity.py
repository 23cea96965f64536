"""Whether a checkpoint is as it was written, and which one a run resumes from."""

import hashlib
import itertools
import json
from collections.abc import Callable
from pathlib import Path

from ds_train.checkpoint.format import (
    MANIFEST,
    Checkpoint,
    Damaged,
    FileKind,
    file_name,
    oldest_first,
)
from ds_train.checkpoint.weights import open_weight_file
from ds_train.distributed.watch import Watch
from ds_train.errors import UserError

CHECKSUMS = "checksums.json"


def checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def find_damage(
    checkpoint: Checkpoint, with_moments: bool = True, watch: Watch | None = None
) -> str | None:
    """Names a file that is missing or has changed. With `watch`, the ranks share the reading."""
    try:
        sums = _expected(checkpoint)
    except Damaged as damage:
        return _first(str(damage), watch)
    names = [name for name in sums if with_moments or not name.startswith("exp_avg")]
    mine = names[watch.ranks.rank :: watch.ranks.count] if watch else names
    path = checkpoint.path
    damaged = next((path / name for name in mine if not _is_whole(path / name, sums[name])), None)
    return _first(f"{damaged} is missing or damaged." if damaged else None, watch)


def check_weights(checkpoint: Checkpoint, watch: Watch | None = None) -> None:
    if damage := find_damage(checkpoint, with_moments=False, watch=watch):
        raise UserError(f"{damage} Copy it again, or name another checkpoint.")


def latest_whole(folder: Path, watch: Watch, say: Callable[[str], None]) -> Checkpoint | None:
    """Damaged ones after it are set aside, but only if there is one to go back to. Collective."""
    damages = {}
    for name in watch.gather([path.name for path in reversed(oldest_first(folder))])[0]:
        try:
            checkpoint = Checkpoint.open(folder / name)
        except Damaged as error:
            damage = _first(str(error), watch)
        else:
            damage = find_damage(checkpoint, watch=watch)
        if damage:
            damages[name] = damage
            continue
        for damaged, damage in damages.items() if watch.ranks.is_first else ():
            places = (folder / f"damaged-{number}-{damaged}" for number in itertools.count(1))
            aside = (folder / damaged).rename(next(path for path in places if not path.exists()))
            say(f"{damage} That checkpoint is now {aside.name}, and {name} is used.")
        return checkpoint
    if damages:
        raise UserError(
            f"{next(iter(damages.values()))} No whole checkpoint is left. Restore one, or to begin "
            f"again move {folder} away."
        )
    return None


def _first(damage: str | None, watch: Watch | None) -> str | None:
    """That any rank has found."""
    return next(filter(None, watch.gather(damage)), None) if watch else damage


def _expected(checkpoint: Checkpoint) -> dict[str, str | None]:
    """Each file's checksum. Where none were kept, its tensors can only be seen to be all there."""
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


def _is_whole(file: Path, expected: str | None) -> bool:
    try:
        if expected is None:
            open_weight_file(file)
        return expected is None or checksum(file) == expected
    except PermissionError:
        raise
    except (OSError, UserError):
        return False
