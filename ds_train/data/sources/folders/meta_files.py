"""A `META` file: YAML that names lists of records, each with a root and a share to keep."""

import itertools
import random
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NamedTuple, TypeVar

from pydantic import Field

from ds_train.data.records import columns
from ds_train.data.records.normalize import Normalizer
from ds_train.data.records.parsing import parse_record
from ds_train.data.sources.tables.files import read_rows
from ds_train.errors import SkipSample, UserError
from ds_train.files import read_text
from ds_train.recipe.parsing import parse_yaml
from ds_train.recipe.validation import KeyPath, Name, Section, validate

T = TypeVar("T")
_RECORDS_TRIED = 100


class _Item(Section):
    path: Name
    type: str | None = None
    """Groups lists elsewhere. Here, all are mixed."""
    root: str | None = None
    ratio: Annotated[float, Field(gt=0, le=1)] | None = None


class _Meta(Section):
    META: Annotated[tuple[_Item, ...], Field(min_length=1)]


class MetaList(NamedTuple):
    path: Path
    root: Path
    ratio: float | None

    def kept(self, records: Sequence[T]) -> list[T]:
        """The same ones at every start, in their order."""
        count = len(records) if self.ratio is None else int(len(records) * self.ratio)
        if records and not count:
            raise UserError(f"{self.path}: a ratio of {self.ratio} keeps no record. Raise it.")
        return [records[n] for n in sorted(random.Random(0).sample(range(len(records)), count))]


def read_meta(file: Path, root: Path | str | None, encoding: str | None) -> list[MetaList]:
    """`root` serves the lists that state none."""
    document = parse_yaml(read_text(file), str(file))
    if not (isinstance(document.value, dict) and "META" in document.value):
        raise UserError(f"{file} has no 'META' list, whose entries each give the 'path' of a list.")

    def origin(key: KeyPath) -> str:
        line = document.lines.get(key) or document.lines.get((*key[:2], "path"))
        return f"{file}:{line}" if line else str(file)

    def found(number: int, key: str, name: str) -> Path:
        path = Path(name.replace("\\", "/")).expanduser()
        for candidate in (path, file.parent / path):
            if candidate.is_dir() if key == "root" else candidate.is_file():
                return candidate.absolute()
        raise UserError(
            f"{origin(('META', str(number), key))}: {key}: there is no "
            f"{'folder' if key == 'root' else 'file'} {name}, in {Path.cwd()} or beside this file."
        )

    lists = []
    for number, item in enumerate(validate(_Meta, {"META": document.value["META"]}, origin).META):
        path = found(number, "path", item.path)
        stated = found(number, "root", item.root) if item.root else root
        start = Path(stated or _where_images_are(path, file.parent, encoding))
        lists.append(MetaList(path, start.absolute(), item.ratio))
    return lists


def _where_images_are(path: Path, beside_meta: Path, encoding: str | None) -> Path:
    normalizer, named = Normalizer(Path(), (), columns.NAMED_IMAGES), list[Path]()
    for row in itertools.islice(read_rows(path, encoding), _RECORDS_TRIED):
        with suppress(SkipSample):
            images = normalizer.split(parse_record(row.record)).images
            named += [image for image in images.values() if isinstance(image, Path)]
    for folder in (Path(), beside_meta):
        with suppress(OSError):  # a name that is too long
            if any((folder / name).is_file() for name in named if not name.is_absolute()):
                return folder
    return path.parent
