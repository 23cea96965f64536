"""From a source's `path` to its shard files."""

import glob
from pathlib import Path

from braceexpand import braceexpand

from ds_train.errors import UserError, suggest

BUILTIN_SCENES = "builtin:scenes"
_COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")


def check_source(path: str) -> None:
    """Refuses a path that gives no shards. Opens none, and draws nothing."""
    if path != BUILTIN_SCENES:
        find_shards(path)


def find_shards(path: str) -> list[Path]:
    if path == BUILTIN_SCENES:
        from ds_train.data.scenes import scene_shards

        path = str(scene_shards())
    elif path.startswith("builtin:"):
        raise UserError(f"data.sources: no source '{path}'. {suggest(path, [BUILTIN_SCENES])}")
    elif "://" in path:
        raise UserError(f"data.sources: {path} is a URL. Copy the shards to a local folder.")
    shards = [shard for match in _matches(path) for shard in _shards_at(match)]
    if not shards:
        raise UserError(
            f"data.sources: {path} has no .tar shards. To pack a folder of images or a JSON list, "
            "run: ds-train shards SOURCE OUT"
        )
    # Overlapping patterns, or links to one file, must not double its samples.
    return list({shard.resolve(): shard.absolute() for shard in shards}.values())


def _matches(path: str) -> list[Path]:
    if (literal := Path(path).expanduser()).exists():  # its name may hold [ or {
        return [literal]
    try:
        patterns = [str(Path(pattern).expanduser()) for pattern in braceexpand(path)]
    except ValueError:
        raise UserError(f"data.sources: {path} has unbalanced braces.") from None
    matches: list[Path] = []
    for pattern in patterns:
        found = sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207 (may be absolute)
        if not found:
            raise UserError(f"data.sources: nothing matches {pattern} (looking from {Path.cwd()}).")
        matches += map(Path, found)
    return matches


def _shards_at(path: Path) -> list[Path]:
    files = [path]
    if path.is_dir():
        # glob leaves out hidden files, such as macOS's ._ twins, and follows linked folders.
        names = glob.glob("**/*.[tT]*", root_dir=path, recursive=True)  # noqa: PTH207
        files = [path / name for name in sorted(names)]
    for file in files:
        if file.name.lower().endswith(_COMPRESSED):
            raise UserError(
                f"{file} is compressed, so its samples cannot be read out of order. "
                "Decompress it to a plain .tar, for instance with gunzip."
            )
    return [file for file in files if file.suffix.lower() == ".tar"]
