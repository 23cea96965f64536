"""A recipe is what it extends, then its own file, then the overrides on the command line."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from ds_train.errors import UserError
from ds_train.files import read_text
from ds_train.recipe.names import RECIPES
from ds_train.recipe.parsing import parse_yaml
from ds_train.recipe.schema import ALTERNATIVES, Recipe
from ds_train.recipe.validation import KeyPath, validate

Setting = tuple[KeyPath, Any]
_COMMAND_LINE = "command line"


def values_of_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    """What they set, as nested mappings, before any schema is known."""
    return Draft.of_values({}, _COMMAND_LINE, overrides).values


def settings(values: Any, path: KeyPath = ()) -> Iterator[Setting]:
    """The leaves of nested mappings. A list is a leaf, as a later layer replaces it whole."""
    if isinstance(values, dict) and values:
        for key, value in values.items():
            yield from settings(value, (*path, key))
    else:
        yield path, values


class Draft:
    """The settings so far, and where each was written."""

    def __init__(self, name: str, defaults: Mapping[str, Sequence[str]] | None = None) -> None:
        self.name, self.defaults = name, defaults or {}
        self.values: dict[str, Any] = {}
        self.origins: dict[KeyPath, str] = {}

    @classmethod
    def of_file(
        cls, name: str, overrides: Sequence[str], defaults: Mapping[str, Sequence[str]] | None
    ) -> Self:
        path, draft = RECIPES.find(name), cls(name, defaults)
        label = path.stem if Path(name).expanduser().is_file() else name.replace("/", "-")
        draft.values["run"] = {"dir": f"runs/{label}"}
        draft.add_defaults("")
        draft.add_file(path)
        draft.add_overrides(overrides)
        return draft

    @classmethod
    def of_values(cls, values: Mapping[str, Any], name: str, overrides: Sequence[str]) -> Self:
        draft = cls(name)
        draft.values = copy.deepcopy(dict(values))
        draft.add_overrides(overrides)
        return draft

    def add_file(self, path: Path, children: tuple[Path, ...] = ()) -> None:
        if path.resolve() in children:
            raise UserError(f"{path}: this recipe extends itself, directly or through another.")
        document = parse_yaml(read_text(path), str(path))
        if not isinstance(document.value, dict):
            raise UserError(f"{path}: a recipe holds keys and values, such as 'family: NAME'.")
        if (parent := document.value.pop("extends", None)) is not None:
            if not isinstance(parent, str):
                raise UserError(f"{path}: 'extends' takes one path or bundled name.")
            try:
                parent_path = RECIPES.find(parent, relative_to=path.parent)
            except UserError as error:
                raise UserError(f"{path}: extends: {error}") from None
            self.add_file(parent_path, (*children, path.resolve()))
        # A section whose keys are all commented out reads as null, and changes nothing.
        layer = {key: value for key, value in document.value.items() if value is not None}
        self._add_layer(list(settings(layer)) if layer else [], str(path))
        self.origins |= {key: f"{path}:{line}" for key, line in document.lines.items()}
        if bundled := RECIPES.name_of(path):
            self.add_defaults(bundled)

    def add_defaults(self, of: str) -> None:
        self.add_overrides(self.defaults.get(of, ()), self.name)

    def add_overrides(self, overrides: Sequence[str], origin: str = _COMMAND_LINE) -> None:
        for override in overrides:
            key, equals, text = override.partition("=")
            path = tuple(key.strip().split("."))
            if not equals or not all(path):
                raise UserError(f"'{override}' is not an override. Write key=value, unspaced.")
            value = parse_yaml(text, f"override {key}").value
            self._add_layer(list(settings(value, path)), origin)

    def _add_layer(self, layer: list[Setting], origin: str) -> None:
        given = {path for path, value in layer if value is not None}
        for section, *pair in ALTERNATIVES:
            inherited = self.values.get(section)
            if isinstance(inherited, dict) and any((section, key) in given for key in pair):
                for key in pair:
                    inherited.pop(key, None)
        for path, value in layer:
            self._set(path, value, origin)

    def _set(self, path: KeyPath, value: Any, origin: str) -> None:
        holder: Any = self.values
        for depth, key in enumerate(path, start=1):
            slot: Any = key
            if isinstance(holder, list):
                if not key.isdecimal() or int(key) >= len(holder):
                    raise UserError(
                        f"{origin}: {'.'.join(path[: depth - 1])} is a list of {len(holder)}. "
                        f"Give a whole list, or a position from 0 in place of '{key}'."
                    )
                slot = int(key)
            old = holder[slot] if isinstance(holder, list) else holder.get(slot)
            if depth == len(path):
                holder[slot] = old if value == {} and isinstance(old, dict) else value
            elif not isinstance(old, dict | list):
                holder[slot] = {}
                self.origins[path[:depth]] = origin
            holder = holder[slot]
        self.origins = {key: at for key, at in self.origins.items() if key[: len(path)] != path}
        self.origins[path] = origin

    def _origin(self, path: KeyPath) -> str:
        prefixes = (path[:length] for length in range(len(path), 0, -1))
        origin = next((self.origins[key] for key in prefixes if key in self.origins), self.name)
        within = {at for key, at in self.origins.items() if key[: len(path)] == path}
        return f"{origin} and the {_COMMAND_LINE}" if _COMMAND_LINE in within - {origin} else origin

    def finish(self, recipe_type: Callable[[str], type[Recipe]]) -> Recipe:
        """`recipe_type` gives the schema of a family's name."""
        family = self.values.get("family")
        if not isinstance(family, str):
            raise UserError(
                f"{self.name}: 'family' is required. Name one, or start from a bundled recipe "
                "with 'extends'; 'ds-train list' shows them."
            )
        try:
            schema = recipe_type(family)
        except UserError as error:
            raise UserError(f"{self._origin(('family',))}: {error}") from None
        return validate(schema, self.values, self._origin)
