"""Strict YAML.

Every scalar but null is read as text, and the schema decides its type. So `lr: 1e-4` is a number,
while a prompt such as `no` or a folder such as `007` stays as it was typed.
"""

from dataclasses import dataclass
from typing import Any

import yaml

from ds_train.errors import UserError
from ds_train.recipe.validation import KeyPath

MAX_VALUES = 100_000  # aliases let a short file expand without bound
MAX_DEPTH = 32
_TAG = "tag:yaml.org,2002:"
_SCALARS = {_TAG + name for name in ("str", "int", "float", "bool", "timestamp", "value")}


@dataclass
class Document:
    value: Any
    lines: dict[KeyPath, int]


def parse_yaml(text: str, name: str) -> Document:
    try:
        root = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, [error.context, error.problem]))
        hint = " Use spaces instead of tabs." if "'\\t'" in problem else ""
        if "\N{NO-BREAK SPACE}" in text:
            hint += " It has no-break spaces, as text copied from a web page does. Retype them."
        raise UserError(f"{name}:{line}: invalid YAML: {problem}.{hint}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{name}: invalid YAML: {str(error).splitlines()[0]}.") from None
    reader = _Reader(name)
    return Document(reader.read(root, ()) if root else None, reader.lines)


class _Reader:
    def __init__(self, name: str) -> None:
        self.name = name
        self.lines: dict[KeyPath, int] = {}
        self.num_values = 0

    def error(self, node: yaml.Node, problem: str) -> UserError:
        return UserError(f"{self.name}:{node.start_mark.line + 1}: {problem}")

    def read(self, node: yaml.Node, path: KeyPath, depth: int = 0) -> Any:
        self.num_values += 1
        if self.num_values > MAX_VALUES or depth > MAX_DEPTH:
            raise self.error(node, f"more than {MAX_VALUES:,} values or {MAX_DEPTH} levels.")
        if node.tag == _TAG + "null":
            return None
        if node.tag in _SCALARS and isinstance(node, yaml.ScalarNode):
            return node.value
        if node.tag == _TAG + "seq" and isinstance(node, yaml.SequenceNode):
            return [
                self.read(item, (*path, str(position)), depth + 1)
                for position, item in enumerate(node.value)
            ]
        if node.tag == _TAG + "map" and isinstance(node, yaml.MappingNode):
            return self.read_mapping(node, path, depth + 1)
        raise self.error(node, f"the tag '{node.tag}' is not allowed. Write a plain value.")

    def read_mapping(self, node: yaml.Node, path: KeyPath, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, value in node.value:
            if key.tag == _TAG + "merge":
                bases = value.value if isinstance(value, yaml.SequenceNode) else [value]
                for base in bases:
                    if not isinstance(base, yaml.MappingNode):
                        raise self.error(key, "'<<' takes a mapping.")
                    merged = self.read(base, path, depth) | merged
                continue
            if not isinstance(key, yaml.ScalarNode):
                raise self.error(key, "a key must be a plain word.")
            key_path = (*path, key.value)
            if key.value in own:
                raise self.error(
                    key,
                    f"duplicate key '{'.'.join(key_path)}', first set on line "
                    f"{self.lines[key_path]}. Keep one.",
                )
            self.lines[key_path] = key.start_mark.line + 1
            own[key.value] = self.read(value, key_path, depth)
        return merged | own
