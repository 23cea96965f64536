"""The recipes, ZeRO configs and modality registries that ship with ds_train."""

from dataclasses import dataclass
from pathlib import Path

from ds_train.errors import UserError, suggest

_PACKAGE = Path(__file__).parent.parent
_ROOT = _PACKAGE / "_bundled" if (_PACKAGE / "_bundled").is_dir() else _PACKAGE.parent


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
