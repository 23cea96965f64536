"""Small sources that are generated into the cache folder on first use."""

import pkgutil
from collections.abc import Iterator
from typing import Self

from ds_train.data.sources.kind import ReadOptions, SourceKind, SourcePath
from ds_train.data.sources.reader import ShardReader
from ds_train.data.sources.tables.kinds import TableFiles
from ds_train.data.sources.tar import TarShards
from ds_train.errors import SourceError, suggest
from ds_train.recipe.data_schema import Source

BUILTIN: dict[str, tuple[type[SourceKind], str]] = {  # each with the function that writes it
    "builtin:scenes": (TarShards, "scenes:scene_shards"),
    "builtin:edits": (TarShards, "scene_tasks:edit_shards"),
    "builtin:questions": (TarShards, "scene_tasks:question_shards"),
    "builtin:modalities": (TarShards, "scene_modalities:modality_shards"),
    "builtin:sorting": (TableFiles, "sorting:sorting_table"),
}


class Builtin(SourceKind):
    description = "a built-in source"

    @classmethod
    def find(cls, path: SourcePath) -> Self | None:
        if not path.text.startswith("builtin:"):
            return None
        if path.text not in BUILTIN:
            raise SourceError(f"no source '{path.text}'. {suggest(path.text, BUILTIN)}")
        return cls()

    def takes(self, key: str, source: Source) -> bool:
        kind, _ = BUILTIN[source.path]
        return kind().takes(key, source)

    def readers(self, source: Source, options: ReadOptions) -> Iterator[ShardReader]:
        kind, writer = BUILTIN[source.path]
        written = kind.find(SourcePath(str(pkgutil.resolve_name(f"{__name__}.{writer}")())))
        assert written
        return written.readers(source, options)
