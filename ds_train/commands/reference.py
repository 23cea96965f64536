"""Writes the page of every recipe key."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic.json_schema import JsonSchemaValue

from ds_train.commands.schema import complete_schema, entries_of, forms_of, section_of
from ds_train.families import FAMILIES, recipe_type
from ds_train.recipe.schema import Recipe

_OPENING = """\
# Recipe keys

Generated from the schemas by `python -m ds_train.commands.reference > docs/reference/keys.md`.
[Recipes](recipes.md) explains files, overrides and completion in an editor.

An empty default is null. The keys under a list belong to each of its items, and `NAME` is a name
that you choose. A key that is required under an optional section is needed only with that section.
"""
_COMMON = "Every family"
_WORDS = {"string": "text", "integer": "integer", "number": "number", "boolean": "boolean"}
_SIGNS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


class Key(NamedTuple):
    type: str
    default: str
    meaning: str


def keys_of(recipe: type[Recipe]) -> dict[str, Key]:
    """By dotted name. A section that is always there, and has nothing to explain, is left out."""
    schema = complete_schema(recipe)
    keys = dict(_keys(schema, schema.get("$defs", {}), ""))
    keys["run.dir"] = keys["run.dir"]._replace(default="`runs/RECIPE`")  # the loader fills it
    return {
        name: key
        for name, key in keys.items()
        if not (name.startswith("validation.sources.") and _as_source(name) in keys)
    }


def reference() -> str:
    tables = {_COMMON: keys_of(Recipe)}
    links = " | ".join(f"[{family}](#{family})" for family in FAMILIES)
    lines = [_OPENING, f"[{_COMMON}](#every-family) | {links}", ""]
    lines += [f"## {_COMMON}", "", *_table(tables[_COMMON])]
    for family in FAMILIES:
        recipe = recipe_type(family)
        keys = keys_of(recipe)
        base = max(
            (n for n in tables if tables[n].keys() <= keys.keys()), key=lambda n: len(tables[n])
        )
        anchor = base.lower().replace(" ", "-")
        parts = ", ".join(f"`{part}`" for part in recipe.parts)
        lines += [f"## {family}", "", f"Its parts are {parts}."]
        lines += [f"These keys add to, or replace, those of [{base.lower()}](#{anchor}).", ""]
        lines += _table({name: key for name, key in keys.items() if tables[base].get(name) != key})
        tables[family] = keys
    return "\n".join(lines)


def _as_source(name: str) -> str:
    return name.replace("validation.", "data.", 1)


def _keys(
    section: JsonSchemaValue, definitions: JsonSchemaValue, prefix: str
) -> Iterator[tuple[str, Key]]:
    for name, node in section["properties"].items():
        form, meaning = forms_of(node)[0], node.get("description", "")
        is_section = section_of(form, definitions) is not None
        if not is_section or meaning or node.get("default", {}) is None:
            if name in section.get("required", ()):
                default = "required"
            else:
                default = _default(node.get("default"), is_section)
            yield prefix + name, Key(_type(node), default, meaning)
        if entries := entries_of(form):
            form, name = forms_of(entries)[0], f"{name}.NAME"
        elif "items" in form:
            form = forms_of(form["items"])[0]
        if inner := section_of(form, definitions):
            yield from _keys(inner, definitions, f"{prefix}{name}.")


def _type(node: JsonSchemaValue) -> str:
    forms = [form for form in forms_of(node) if form.get("type") != "null"]
    choices = [c for form in forms for c in form.get("enum", [form.get("const")]) if c is not None]
    words = [f"`{choice}`" for choice in choices]
    others = [_form(form) for form in forms if not {"enum", "const"} & form.keys()]
    return ", ".join(filter(None, [*words, " or ".join(dict.fromkeys(filter(None, others)))]))


def _form(form: JsonSchemaValue) -> str:
    if "$ref" in form:
        return "section"
    if items := form.get("prefixItems"):
        return f"{len(items)} x {_grouped(_type(items[0]))}"
    if form["type"] == "array":
        return f"list of {_grouped(_type(form['items']))}"
    if form["type"] == "object":
        names = form.get("propertyNames", {})
        origin = f" from ({_type(names)})" if "enum" in names else ""
        values = _type(entries_of(form) or {"type": "null"})
        return f"mapping{origin} to {_grouped(values)}" if values else ""
    bounds = {form[name]: sign for name, sign in _SIGNS.items() if name in form}
    limits = ", ".join(f"{sign} {bound:g}" for bound, sign in bounds.items())
    return f"{_WORDS[form['type']]} {limits}".strip()


def _grouped(words: str) -> str:
    return f"({words})" if "," in words or " or " in words else words


def _default(value: Any, is_section: bool) -> str:
    if value is None:
        return ""
    return "as below" if is_section else f"`{_as_yaml(value)}`"


def _as_yaml(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_as_yaml, value))}]"
    if isinstance(value, dict):
        pairs = (f"{name}: {_as_yaml(each)}" for name, each in value.items() if each is not None)
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, str):
        return value or '""'
    return json.dumps(value).replace("e-0", "e-")


def _table(keys: dict[str, Key]) -> list[str]:
    rows = [(f"`{name}`", *key) for name, key in keys.items()]
    cells = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in rows]
    return [
        "| Key | Type | Default | Meaning |",
        "|---|---|---|---|",
        *(f"| {c} |" for c in cells),
        "",
    ]


if __name__ == "__main__":
    print(reference(), end="")  # noqa: T201
