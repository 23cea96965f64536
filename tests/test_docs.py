import ast
import re

import pytest

from ds_train.families import FAMILIES, recipe_type
from ds_train.recipe.schema import Recipe
from ds_train.recipe.validation import dotted_keys
from tests.helpers import ROOT


def leaves(schema):
    keys = list(dotted_keys(schema))
    return {key for key in keys if not any(other.startswith(f"{key}.") for other in keys)}


PAGES = {"bagel": ["unified", "unified-data"], "llada_o": ["unified", "unified-data", "llada_o"]}
PAGES["modus"] = ["unified", "unified-data", "modus"]


@pytest.mark.parametrize("page", ["recipes", *FAMILIES])
def test_every_recipe_key_is_documented(page):
    keys = leaves(Recipe) if page == "recipes" else leaves(recipe_type(page)) - leaves(Recipe)
    keys = {key for key in keys if not key.startswith("validation.sources.")}  # as data.sources
    pages = [
        *PAGES.get(page, [page]),
        *["conversations"] * any(key.startswith("chat.") for key in keys),
    ]
    text = "".join((ROOT / "docs" / f"{name}.md").read_text() for name in pages)
    assert keys and not {key for key in keys if f"`{key}`" not in text}


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (path or page.name)
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
                assert anchor in slugs, f"{page.name}: {path}#{anchor}"


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("families", ("deepspeed", "ds_train.engine")),
        ("engine", ("ds_train.families.",)),
        ("data", ("deepspeed", "ds_train.engine", "ds_train.families")),
    ],
)
def test_imports_point_one_way(folder, forbidden):
    for path in (ROOT / "ds_train" / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", None) or alias.name for alias in node.names]
                assert not any(name.startswith(forbidden) for name in names), path
