"""Plain text files, copied once to a table whose rows each hold some paragraphs."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

from ds_train.data.records.columns import CONTINUES
from ds_train.data.sources.caching import file_identity
from ds_train.data.sources.folders.layouts import Folder
from ds_train.data.sources.kind import SourcePath, each_once
from ds_train.data.sources.tables.files import Row, write_rows, written_once
from ds_train.data.sources.tables.kinds import Tables
from ds_train.data.sources.tables.reader import Table
from ds_train.errors import UserError
from ds_train.files import cache_file
from ds_train.recipe.data_schema import Source

# Few enough that one book can be shuffled and held out from. It decides the data order, so it must
# never change.
ROW_CHARACTERS = 2**15


class TextFiles(Tables):
    description = "text files"
    keys = ("split", "encoding")

    @classmethod
    def find(cls, path: SourcePath) -> Self | None:
        files = [each for each in path.matches if each.suffix.lower() == ".txt" and each.is_file()]
        files += [top / name for top in path.folders for name in Folder(top).ending_in(".txt")]
        return cls(each_once(files)) if files else None

    def _open(self, source: Source) -> Iterator[Table]:
        names = self.names_below_their_folder()
        state = json.dumps([*map(file_identity, self.paths), source.encoding])
        file = cache_file("texts-v1", state, ".arrow")
        written_once(file, lambda: write_rows(file, _rows(self.paths, names, source.encoding)))
        yield Table(Path(str(self.paths[0]).removesuffix(names[0])), file.name, file)


def _rows(paths: Sequence[Path], names: Sequence[str], encoding: str | None) -> Iterator[Row]:
    for path, name in zip(paths, names, strict=True):
        line, name = 1, name.encode(errors="backslashreplace").decode()
        try:
            for text, continues in _paragraphs(path, encoding):
                if "\0" in text:  # as UTF-16 without its mark has
                    raise UnicodeError
                record = {"text": text, CONTINUES: continues}
                yield Row(f"{name}:{line}", json.dumps(record).encode())
                line += text.count("\n")
        except UnicodeError:
            raise UserError(
                f"{path}: this is not {encoding or 'UTF-8'} text. Save it as UTF-8, or set the "
                "source's 'encoding'."
            ) from None
        except OSError as error:
            raise UserError(f"{path}: {error.strerror}.") from None


def _paragraphs(path: Path, encoding: str | None) -> Iterator[tuple[str, bool]]:
    """All of its text, each part with whether more follows."""
    with path.open(encoding=encoding or "utf-8") as file:
        text = file.read(1).removeprefix("\ufeff")
        while len(text := text + file.read(2 * ROW_CHARACTERS - len(text))) == 2 * ROW_CHARACTERS:
            gaps = (text.rfind(g, ROW_CHARACTERS // 2, ROW_CHARACTERS) for g in ("\n\n", "\n", " "))
            cut = next((at for at in gaps if at > 0), ROW_CHARACTERS)
            yield text[:cut], True
            text = text[cut:]
        yield text, False
