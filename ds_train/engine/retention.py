"""Which checkpoints stay: the latest ones, and the best in validation."""

import shutil
from contextlib import suppress
from pathlib import Path

from ds_train.engine.checkpoint import Best, checkpoint_path, hidden, oldest_first


def tidy_checkpoints(
    folder: Path, keep: int | None, best: Best | None, beaten: Best | None
) -> None:
    """`beaten` was the best before the checkpoint that has just been written."""
    link_best(folder, best)
    spared = checkpoint_path(folder, best.step) if best else None
    unwanted = oldest_first(folder)[:-keep] if keep else []
    if beaten and beaten.is_extra:
        unwanted.append(checkpoint_path(folder, beaten.step))
    for path in unwanted:
        if path != spared and path.exists():
            shutil.rmtree(path.rename(hidden(path)))  # a kill midway must not leave half in view


def link_best(folder: Path, best: Best | None) -> None:
    """The manifest is what counts. The link is a convenience, and some file systems have none."""
    link, scratch = folder / "best", folder / ".best.partial"
    with suppress(OSError):
        scratch.unlink(missing_ok=True)
        if best is None:
            link.unlink(missing_ok=True)
            return
        scratch.symlink_to(checkpoint_path(folder, best.step).name)
        scratch.replace(link)
