"""What each family's page marks as carrying loss is what its loss counts."""

import numpy as np
import pytest
from PIL import Image

from tests.commands.check.helpers import QUICK, Page, checked
from tests.families.unified.helpers import SMALL
from tests.families.unified.modus.helpers import sources, write_scenes
from tests.helpers import build_family, build_planner, image_bytes
from tests.text_helpers import source, write_jsonl

TALK = {"question": "Which?", "answer": "That one."}


def first_sample(*overrides, recipe):
    family = build_family(*QUICK, *overrides, recipe=recipe)
    planner = build_planner(family)
    sample = next(planner.steps(planner.start)).visits[0].read()
    encoded = family.encode(sample)
    return family.show(sample, encoded), family.counts(family.collate([encoded]))


@pytest.mark.parametrize(
    ("name", "marked", "pictures"),
    [
        ("nanovlm", "loss", 1),
        ("bagel", "loss", 1),
        ("llada_o", "masked", 1),
        ("llada2", "masked", 0),
    ],
)
def test_the_page_marks_the_answer(tmp_path, name, marked, pictures):
    (tmp_path / "a.png").write_bytes(image_bytes())
    talk = write_jsonl(tmp_path / "talk.jsonl", [TALK | ({"image": "a.png"} if pictures else {})])
    own = {"nanovlm": [], "llada2": ["diffusion.noise=[1, 1]"]}.get(name, SMALL)
    report = checked(tmp_path, *QUICK, *own, source(talk), recipe=f"{name}/tiny", samples=1)
    page = Page(tmp_path)
    assert not report.need.gaps and len(page.all("img")) == pictures
    assert "Which?" in page.text("") and page.text(marked) not in ("", "Green", "Purple")
    if name != "llada_o":  # which draws the share that it masks
        assert "That one.<|im_end|>" in page.text(marked)


def test_masked_tokens_are_those_of_the_loss(tmp_path):
    talk = write_jsonl(tmp_path / "talk.jsonl", [TALK | {"answer": "x" * 40}])
    shown, counts = first_sample(source(talk), recipe="llada2/tiny")
    masked = "".join(part.content for part in shown if part.is_masked).replace("<|im_end|>", "$")
    assert 0 < len(masked) == counts["answer"] + counts["fill"] and masked.count("x") < 40


def test_tiles_are_put_together_again(tmp_path):
    side = build_family(recipe="nanovlm/tiny").architecture.tile_size
    colors = np.arange(18, dtype=np.uint8).reshape(2, 3, 3) * 14
    Image.fromarray(colors.repeat(side, 0).repeat(side, 1)).save(tmp_path / "a.png")
    talk = write_jsonl(tmp_path / "talk.jsonl", [TALK | {"image": "a.png"}])
    shown, _ = first_sample(source(talk), f"images.max_side={3 * side}", recipe="nanovlm/tiny")
    whole, tiled = (part for part in shown if not isinstance(part.content, str))
    assert whole.content.size == (side, side) and tiled.note.startswith("6 tile(s)")
    assert (np.asarray(tiled.content)[side // 2 :: side, side // 2 :: side] == colors).all()


def test_modus_names_the_target(tmp_path):
    scenes = sources(write_scenes(tmp_path / "a.tar", 2), "depth", conditions=["rgb"])
    report = checked(tmp_path, *SMALL, *QUICK, scenes, recipe="modus/tiny", samples=1)
    (target,) = (image for image in Page(tmp_path).all("img") if "loss" in image["class"])
    assert not report.need.gaps and "<|depth_start|>" in target["title"]
