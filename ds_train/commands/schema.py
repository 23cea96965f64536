"""A family's recipe keys as JSON Schema, by which editors complete and check a recipe's file."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema, to_jsonable_python

from ds_train.families import recipe_type
from ds_train.recipe.family_schema import Tower
from ds_train.recipe.schema import Recipe
from ds_train.recipe.validation import OTHER_FORMS

_NULL = {"type": "null"}
_NOTES: tuple[str, ...] = ("description", "default")
_EXTENDS = "A bundled recipe's name, or a path relative to this file, whose settings come first."
# A bound that follows a validator keeps pydantic's name for it.
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def complete_schema(recipe: type[Recipe]) -> JsonSchemaValue:
    """For a recipe that has all its layers."""
    return recipe.model_json_schema(schema_generator=_Generator)


def editor_schema(family: str) -> JsonSchemaValue:
    """For one file, which may leave anything to the recipe that it extends, or that extends it."""
    schema = complete_schema(recipe_type(family))
    for section in _merged_sections(schema, schema.get("$defs", {}), set()):
        section.pop("required", None)
        if (entries := entries_of(section)) and "$ref" in entries:  # null removes a named section
            entries["anyOf"] = [{"$ref": entries.pop("$ref")}, _NULL]
    for node in list(_nodes(schema)):
        if node.get("type") == "string":  # the key decides the type, so 007 may be a text
            node["type"] = ["string", "number"]
    keys = schema["properties"]
    keys["family"]["const"] = family
    keys = {"extends": {"type": "string", "description": _EXTENDS}, **keys}
    return {
        "$schema": GenerateJsonSchema.schema_dialect,
        **schema,
        "title": f"A ds_train recipe of the family {family}",
        "properties": {name: _or_null(key) for name, key in keys.items()},
    }


def forms_of(node: JsonSchemaValue) -> list[JsonSchemaValue]:
    """The alternatives that a value has, its full form first."""
    if "anyOf" not in node:
        return [node]
    return [form for each in node["anyOf"] for form in forms_of(each)]


def section_of(form: JsonSchemaValue, definitions: JsonSchemaValue) -> JsonSchemaValue | None:
    return definitions[form["$ref"].rpartition("/")[2]] if "$ref" in form else None


def entries_of(form: JsonSchemaValue) -> JsonSchemaValue | None:
    """The schema of the values of a mapping whose keys the user chooses."""
    entries = [*form.get("patternProperties", {}).values(), form.get("additionalProperties")]
    return entries[0] if isinstance(entries[0], dict) else None


class _Generator(GenerateJsonSchema):
    def function_before_schema(
        self, schema: core_schema.BeforeValidatorFunctionSchema
    ) -> JsonSchemaValue:
        full = super().function_before_schema(schema)
        reader: Any = schema["function"]["function"]
        others = [TypeAdapter(form).json_schema() for form in OTHER_FORMS.get(reader, ())]
        return {"anyOf": [full, *others]} if others else full

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        section, result = schema["cls"], super().model_schema(schema)
        for name, key in result["properties"].items():
            field = section.model_fields.get(name)
            if field and field.default_factory in (dict, list):
                key["default"] = to_jsonable_python(field.get_default(call_default_factory=True))
            if description := _description(section, name):
                key["description"] = description
        return result

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: JsonSchemaValue, parent_key: str | None = None) -> JsonSchemaValue:
        for node in list(_nodes(value)):
            for name in _BOUNDS.keys() & node.keys():
                if isinstance(node[name], int | float):
                    node[_BOUNDS[name]] = node.pop(name)
        return super().sort(value, parent_key)


def _description(section: type[BaseModel], name: str) -> str:
    """A key that a subclass states again, as to change its default, keeps its meaning."""
    fields = (getattr(base, "model_fields", {}).get(name) for base in section.__mro__)
    text = next((field.description for field in fields if field and field.description), "")
    if issubclass(section, Tower) and name in section.scratch_sizes:
        text += f" Only without a `path`, and then by default {section.scratch_sizes[name]}."
    return " ".join(text.split())


def _merged_sections(
    section: JsonSchemaValue, definitions: JsonSchemaValue, seen: set[int]
) -> Iterator[JsonSchemaValue]:
    """Those outside lists. A list is replaced whole, so its items need all that they require."""
    if id(section) in seen:
        return
    seen.add(id(section))
    yield section
    entries = entries_of(section)
    for key in [*section.get("properties", {}).values(), *([entries] if entries else [])]:
        for form in forms_of(key):
            yield from _merged_sections(section_of(form, definitions) or form, definitions, seen)


def _nodes(value: Any) -> Iterator[JsonSchemaValue]:
    if isinstance(value, dict):
        yield value
        value = [each for name, each in value.items() if name != "default"]
    for each in value if isinstance(value, list) else ():
        yield from _nodes(each)


def _or_null(key: JsonSchemaValue) -> JsonSchemaValue:
    """A section whose keys are all commented out reads as null."""
    notes = {name: key.pop(name) for name in _NOTES if name in key}
    forms = forms_of(key)
    return {"anyOf": forms if _NULL in forms else [*forms, _NULL], **notes}
