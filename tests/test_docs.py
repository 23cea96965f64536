import importlib.util
import re

import pytest

from ds_train.commands.reference import keys_of, reference
from ds_train.families import FAMILIES, recipe_type
from ds_train.recipe.validation import dotted_keys
from tests.helpers import ROOT

README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def text_of(page):
    return page.read_text(encoding="utf-8")


def links_of(page):
    links = re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text_of(page))
    return [((page.parent / (path or page.name)).resolve(), anchor) for path, anchor in links]


def test_the_reference_is_up_to_date():
    command = "python -m ds_train.commands.reference > docs/reference/keys.md"
    assert text_of(DOCS / "reference/keys.md") == reference(), f"run: {command}"


@pytest.mark.parametrize("family", FAMILIES)
def test_every_recipe_key_has_a_meaning_in_the_reference(family):
    recipe = recipe_type(family)
    described = {name.replace(".NAME", "") for name, key in keys_of(recipe).items() if key.meaning}
    keys = {key.replace("validation.sources.", "data.sources.") for key in dotted_keys(recipe)}
    sections = {key.rpartition(".")[0] for key in keys}
    assert not keys - sections - described


@pytest.mark.parametrize("family", FAMILIES)
def test_published_flags_are_mapped_to_keys_that_exist(family):
    section = text_of(DOCS / "reference/upstream.md").split(f"## {family}\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\|.*\|(.*)\|$", section, re.MULTILINE)
    named = set(re.findall(r"`(\w+\.[\w.]+)`", "".join(rows).replace(".NAME", "")))
    assert named and not named - set(dotted_keys(recipe_type(family)))


def test_the_readme_leads_to_every_page_and_every_image_is_shown():
    assert set(DOCS.rglob("*.md")) <= {target for target, _ in links_of(README)}
    shown = {target for page in PAGES for target, _ in links_of(page) if target.suffix == ".png"}
    assert shown and shown == set(DOCS.glob("images/*"))


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in links_of(page):
        assert target.exists()
        if anchor:
            prose = re.sub(r"(?s)```.*?```", "", text_of(target))
            headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_files_and_folders_that_the_manual_names_exist():
    pattern = r"(?<![\w/.-])(?:ds_train|tests|benchmarks|examples|launch|docs)/[\w./-]*"
    sources = [*PAGES, *ROOT.glob("ds_train/**/*.py"), *ROOT.glob("benchmarks/**/*.py")]
    named = {name.rstrip(".") for file in sources for name in re.findall(pattern, text_of(file))}
    assert named and not {name for name in named if not (ROOT / name).exists()}


def test_the_benchmarks_that_the_manual_names_exist():
    groups = "|".join(folder.parent.name for folder in ROOT.glob("benchmarks/*/__init__.py"))
    named = re.findall(r"-m benchmarks\.([\w.]+)", "".join(map(text_of, PAGES)))
    named += re.findall(rf"`((?:{groups})\.\w+)", text_of(DOCS / "benchmarks.md"))
    keys = set(dotted_keys(recipe_type("lumina")))  # `data.max_pixels` looks like one
    missing = {n for n in set(named) - keys if not importlib.util.find_spec(f"benchmarks.{n}")}
    assert named and not missing
