"""What an editor makes of a recipe's file, given the output of `ds-train schema`."""

import json
import re
from functools import cache

import pytest
import yaml
from jsonschema import Draft202012Validator
from typer.testing import CliRunner

from ds_train.cli import app
from ds_train.errors import UserError
from ds_train.families import load_recipe
from ds_train.recipe.names import RECIPES
from tests.helpers import ROOT


class EditorsLoader(yaml.SafeLoader):
    """Editors follow YAML 1.2, in which 1e-4 is a number."""


EditorsLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"\d+e-?\d+$"), list("0123456789")
)


@cache
def validator(family):
    schema = json.loads(CliRunner().invoke(app, ["schema", family]).output)
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


def is_marked(family, text):
    return not validator(family).is_valid(yaml.load(text, EditorsLoader))


def test_every_bundled_recipe_passes():
    for name, path in RECIPES.files().items():
        assert not is_marked(name.partition("/")[0], path.read_text()), name


@pytest.mark.parametrize(
    ("family", "text", "is_wrong"),
    [
        ("lumina", "train: {steps: 1e5}\noptimizer:\n", False),
        ("lumina", "data: {sources: [a/, {path: b, config: all}], resolutions: [32]}", False),
        ("lumina", "sample: {size: 32, prompts: [1984]}\nrun: {seed: 1}", False),
        ("lumina", "sample: {size: 32x24}\nema: {decay: null}", False),
        ("lumina", 'evaluation: {command: [sleep, 5, {step}, "{run}"]}', False),
        ("lumina", "train: {stesp: 5}", True),
        ("lumina", "train: {steps: 0}", True),
        ("lumina", "train: {precision: int8}", True),
        ("lumina", "lora: {rank: 5000}", True),
        ("lumina", "data: {sources: [{weight: 2}]}", True),
        ("lumina", "chat: {max_tokens: 5}", True),
        ("lumina", "family: nanovlm", True),
        ("bagel", "encoders: {vae: null}\nsample: {prompts: [a, {text: b, task: draw}]}", False),
        ("modus", "model: {modalities: {depth: {label: far}, spare: null}}", False),
        ("modus", "sample: {targets: depth, conditions: {det: [[0, 0, 5, 5]]}}", False),
        ("modus", "model: {modalities: {depth: {lable: far}}}", True),
    ],
)
def test_an_editor_marks_what_the_trainer_refuses(tmp_path, family, text, is_wrong):
    path = tmp_path / "mine.yaml"
    path.write_text(f"extends: {family}/tiny\n{text}")
    assert is_marked(family, path.read_text()) == is_wrong
    if is_wrong:
        with pytest.raises(UserError):
            load_recipe(str(path))
    else:
        load_recipe(str(path))


def test_a_users_family_brings_its_keys_and_their_meanings():
    family = "examples.painter:Painter"
    assert not is_marked(family, (ROOT / "examples/painter.yaml").read_text())
    assert is_marked(family, "paint: {points: 0}")
    size = validator(family).schema["$defs"]["PaintSection"]["properties"]["size"]
    assert (size["default"], size["description"]) == (
        160,
        "The side of the pictures that it paints.",
    )
