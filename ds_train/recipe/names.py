"""Names that a recipe may use: those on the Hugging Face Hub, and those of bundled files."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from ds_train.errors import UserError, suggest

_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(refs/\w+/[^/]+|[^/]+))?(?:/(.+))?")
_OF_PULL_REQUESTS = re.compile(r"refs/\w+/[^/]+")
_KEYWORDS = ("auto", "builtin")
_PACKAGE = Path(__file__).parent.parent
_ROOT = _PACKAGE / "_bundled" if (_PACKAGE / "_bundled").is_dir() else _PACKAGE.parent


class HubName(NamedTuple):
    """`owner/name`, with an optional `@revision` and `/file`."""

    repository: str
    revision: str | None = None
    file: str | None = None

    @classmethod
    def of(cls, location: str) -> "HubName | None":
        """None for a path that exists, and for what no repository could be called."""
        parts = _NAME.fullmatch(location)
        if not parts or location in _KEYWORDS or Path(location).exists():
            return None
        return cls(parts[1], parts[2] and unquote(parts[2]), parts[3])

    def __str__(self) -> str:
        name = self.repository
        if self.revision:  # any other slash would begin the file's name
            kept = "/" if _OF_PULL_REQUESTS.fullmatch(self.revision) else ""
            name += f"@{quote(self.revision, safe=kept)}"
        return f"{name}/{self.file}" if self.file else name


def split_revision(location: str) -> tuple[str, dict[str, str]]:
    """What Hugging Face's libraries take: a path or a name, and any `revision` argument."""
    name = HubName.of(location)
    if name is None or name.revision is None:
        return location, {}
    return str(name._replace(revision=None)), {"revision": name.revision}


@dataclass(frozen=True)
class Bundle:
    noun: str
    folder: Path
    suffix: str
    keywords: tuple[str, ...] = ()
    """What may stand in place of a name."""

    def files(self) -> dict[str, Path]:
        return {
            path.relative_to(self.folder).with_suffix("").as_posix(): path
            for path in sorted(self.folder.rglob(f"*{self.suffix}"))
        }

    def name_of(self, path: Path) -> str | None:
        return next((name for name, file in self.files().items() if path.samefile(file)), None)

    def find(self, name: str, relative_to: Path = Path()) -> Path:
        """The file at that path if there is one, or else the bundled file of that name."""
        path = relative_to / Path(name).expanduser()
        if path.is_file():
            return path
        files = self.files()
        if name in files:
            return files[name]
        advice = suggest(name, [*self.keywords, *files])
        raise UserError(f"'{path}' is neither a file nor a bundled {self.noun}. {advice}")


RECIPES = Bundle("recipe", _ROOT / "recipes", ".yaml")
ZERO_CONFIGS = Bundle("ZeRO config", _ROOT / "ds_configs", ".json", ("auto",))
REGISTRIES = Bundle("registry", _ROOT / "modalities", ".yaml")
