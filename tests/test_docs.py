import re

import pytest

from ds_train.commands.reference import keys_of, reference
from ds_train.families import FAMILIES, recipe_type
from ds_train.recipe.validation import dotted_keys
from tests.helpers import ROOT


def test_the_reference_is_up_to_date():
    page = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert page == reference(), "run: python -m ds_train.recipe.reference > docs/reference.md"


@pytest.mark.parametrize("family", FAMILIES)
def test_every_recipe_key_has_a_meaning_in_the_reference(family):
    recipe = recipe_type(family)
    described = {name.replace(".NAME", "") for name, key in keys_of(recipe).items() if key.meaning}
    keys = {key.replace("validation.sources.", "data.sources.") for key in dotted_keys(recipe)}
    sections = {key.rpartition(".")[0] for key in keys}
    assert not keys - sections - described


@pytest.mark.parametrize("family", FAMILIES)
def test_published_flags_are_mapped_to_keys_that_exist(family):
    text = (ROOT / "docs" / f"{family.replace('bagel', 'unified')}.md").read_text()
    rows = re.findall(r"^\|.*\|(.*)\|$", text.split("## Keys")[1].split("\n## ")[0], re.MULTILINE)
    named = set(re.findall(r"`(\w+\.[\w.]+)`", "".join(rows).replace(".NAME", "")))
    assert named and not named - set(dotted_keys(recipe_type(family)))


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (path or page.name)
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
                assert anchor in slugs, f"{page.name}: {path}#{anchor}"
