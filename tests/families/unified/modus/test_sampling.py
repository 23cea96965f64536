"""Constrained decoding, chains, and the scores of what is generated."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from ds_train.errors import UserError
from ds_train.families.unified.modus.assess import score
from ds_train.families.unified.modus.generate import backdrop_of, read_request
from ds_train.families.unified.modus.modalities.base import Annotation
from ds_train.families.unified.modus.modalities.boxes import Boxes, box_iou
from ds_train.families.unified.modus.packing import ModalText
from ds_train.families.unified.modus.recipe import ModusPrompt
from ds_train.family import Prompt
from ds_train.previews import prompt_image
from tests.families.unified.helpers import generated, uncached_logits
from tests.families.unified.modus.helpers import small_modus
from tests.families.unified.modus.test_samples import RGB, told
from tests.text_helpers import CPU, starting_model

PICTURE = prompt_image("builtin:modalities/0", "")


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def lively(*overrides):
    family = small_modus("sample={steps: 2, max_tokens: 15}", *overrides)
    family.load_encoders(CPU, torch.float32)
    return family, starting_model(family, scale=8)


def asking(targets, text="", image=PICTURE, **keys):
    return Prompt(text, image, entry=ModusPrompt(targets=targets, **keys))


def chain_of(family):
    chain = family._chain((0,), 0)
    chain.give(family.modalities["rgb"], Annotation(PICTURE))
    return chain


@pytest.mark.parametrize("seed", range(6))
def test_any_draw_is_well_formed(seed):
    family, model = lively(f"sample={{temperature: 3, seed: {seed}, token_guidance: 2}}")
    (output,) = family.generate(model, [asking(["mosaic", "objects"])])
    codes, objects = json.loads(output["mosaic"]), json.loads(output["objects"])
    (box,) = json.loads(family.generate(model, [asking("det", "a cat")])[0]["det"])
    assert len(codes) == 9 and set(codes) <= set(range(8))
    assert 1 <= len(objects) <= 3 and {each["label"] for each in objects} <= {0, 1, 2}
    for x1, y1, x2, y2 in (each["bbox"] for each in [box, *objects]):
        assert 0 <= x1 <= x2 < 1000 and 0 <= y1 <= y2 < 1000


@pytest.mark.parametrize("scale", [1, 3])
def test_greedy_codes_equal_those_without_a_cache(scale):
    family, model = lively(f"sample.token_guidance={scale}")
    chain, modality = chain_of(family), family.modalities["mosaic"]
    ids = generated(family, model, chain.generate(modality, "", (0, 0), family.recipe.sample)).value
    fed = np.array([family.vocabulary.markers["mosaic"][0], *ids])
    text = ModalText(fed, "causal", np.arange(9), modality="mosaic")
    with_picture, without = (
        uncached_logits(family, model, [*given, text]) for given in (chain.history.full, [])
    )
    codes = family.vocabulary.codes["mosaic"]
    guided = without + scale * (with_picture - without)
    assert codes[guided[:, codes].argmax(dim=1)].tolist() == ids.tolist()


def test_a_chain_keeps_its_results_as_conditions_and_forgets_its_instructions():
    family, model = lively("tasks.target_instructions=true")
    chain, modalities = chain_of(family), family.modalities
    chain.give(modalities["caption"], Annotation("cats"))
    chain.keep(
        modalities["depth"],
        generated(
            family, model, chain.generate(modalities["depth"], "", (6, 6), family.recipe.sample)
        ),
    )
    chain.keep(modalities["caption"], Annotation("dogs"))
    depth = "clean:depth vit:depth"
    assert [told(family, segments) for segments in chain.history] == [
        f"{RGB} cats {depth} dogs",
        f"{RGB} {depth}",
        "cats dogs",
    ]
    assert told(family, chain.question("Why?")) == "vit:vision cats vit:depth dogs Why?"


def test_a_prompt_is_a_caption_or_waits_for_the_target_that_needs_it():
    family, model = lively()
    request = read_request(
        asking(["depth"], "cats", conditions={"det": [0, 0, 500, 500]}),
        family.recipe.sample,
        family.modalities,
    )
    assert [modality.name for modality, _ in request.given] == ["rgb", "det", "caption"]
    assert [
        modality.name
        for modality, _ in read_request(
            asking(["seg"], "cats"), family.recipe.sample, family.modalities
        ).given
    ] == ["rgb"]
    (output,) = family.generate(model, [asking(["depth", "seg", "detect", "text"], "cat")])
    assert list(output) == ["depth", "seg", "seg-drawn", "detect", "detect-drawn", "text"]


def test_boxes_and_masks_are_drawn_on_the_image():
    family, _ = lively()
    modalities, known = family.modalities, [(family.modalities["rgb"], Annotation(PICTURE))]
    box = Annotation(family.vocabulary.box_tokens(np.array([[0.25, 0.25, 0.75, 1]])).ravel(), "a")
    shown, plain = (
        modalities["det"].show(box, lambda: backdrop_of(known)),
        PICTURE.resize((192, 192), 0),
    )
    assert json.loads(shown[""]) == [{"phrase": "a", "bbox": [250, 250, 750, 958]}]
    changed = (np.asarray(shown["-drawn"]) != np.asarray(plain)).any(axis=2)
    assert Image.fromarray(changed).getbbox() == (48, 48, 145, 185)
    mask = Image.new("RGB", (2, 1))
    mask.putpixel((0, 0), (200, 0, 0))
    drawn = modalities["seg"].show(Annotation(mask), lambda: backdrop_of(known))["-drawn"]
    assert drawn.getpixel((0, 0))[0] == (plain.getpixel((0, 0))[0] + 200) // 2


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (asking("det"), "needs --prompt"),
        (asking("depth", image=None), "needs an input"),
        (asking(["rgb", "det"], "a cat", image=None), "--prompt goes to 'det'"),
        (asking("rgb", conditions={"det": [[0.1, 0.1, 0.5, 0.5]]}), "whole thousandths"),
        (asking(["text", "depth"], "a"), "must be the last"),
        (asking([], conditions={"caption": "a"}), "Give --target"),
        (asking("rgb", conditions={"mosaic": [1, 2]}), "9 codes below 8"),
        (asking("rgb", conditions={"det": [5, 5, 1, 1]}), "x1, y1, x2, y2"),
        (asking("rgb", conditions={"objects": [0, 0, 1, 1, 3]}), "then its class"),
        (asking("rgb", conditions={"depth": "gone.png"}), "gone.png"),
        (asking("rgb", task="draw"), "both a task and targets"),
    ],
)
def test_prompts_that_cannot_be_served(prompt, message):
    with pytest.raises(UserError, match=message):
        small_modus().check_prompt(prompt)


def test_scores(tmp_path):
    save_file(
        {"vectors": torch.eye(8) + torch.eye(8).roll(1, 1)}, file := tmp_path / "a.safetensors"
    )
    family = small_modus(f"validation.decoders.mosaic={file}")
    family.start_assessing()

    def figures(name, *values):
        return score(family.modalities[name], *values, family.decoders.get(name))

    gray, black = Image.new("RGB", (2, 2), (51, 51, 51)), Image.new("RGB", (4, 4))
    assert figures("depth", gray, black) == {"image_error": pytest.approx(0.2)}
    half, whole = Image.new("RGB", (2, 2)), Image.new("RGB", (2, 2), "red")
    half.paste("blue", (0, 0, 1, 2))
    assert figures("seg", half, whole) == {"mask_iou": 0.5}
    codes = family.vocabulary.codes["mosaic"]
    expected = {"code_accuracy": 1 / 3, "cosine": 0.5}
    assert figures("mosaic", codes[[0, 1, 5]], codes[[0, 2, 3]]) == pytest.approx(expected)
    true = Boxes(np.array([[0, 0, 0.5, 0.5], [0.5, 0.5, 1, 1]]), np.array([0, 1]))
    made = Boxes(np.array([[0, 0, 0.5, 1]]), np.array([0]))
    assert [box_iou(made, true, is_one) for is_one in (True, False)] == pytest.approx([0.5, 1 / 3])
    with pytest.raises(UserError, match="should take a NumPy array"):
        small_modus("validation.decoders.mosaic=torch:relu").start_assessing()
    with pytest.raises(UserError, match="neither a file nor"):
        small_modus("validation.decoders.mosaic=gone:decode").start_assessing()
