"""The published ids follow from the bundled registry, and a user's modalities move none of them."""

import numpy as np
import pytest
import torch

from ds_train.errors import UserError
from ds_train.families import load_family, load_recipe, restore_recipe
from ds_train.families.unified.modus.recipe import ModusModel
from ds_train.families.unified.modus.recipe.registry import token_names
from tests.conftest import REFERENCE_DIR
from tests.families.unified.helpers import published_overrides
from tests.families.unified.modus.helpers import small_modus
from tests.helpers import build_family
from tests.text_helpers import numbered_tokenizer, starting_model


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """The last stage at full size, with a tokenizer of Qwen2.5's size that has its markers."""
    names = {"bos_token": ("<|im_start|>", 151_644), "eos_token": ("<|im_end|>", 151_645)}
    names |= {"cls_token": ("<|vision_start|>", 151_652), "sep_token": ("<|vision_end|>", 151_653)}
    tokenizer = numbered_tokenizer(tmp_path_factory.mktemp("qwen"), 151_665, **names)
    return build_family(f"model={{init_from: null, tokenizer: {tokenizer}}}", recipe="modus/stage3")


def test_the_published_ids(published):
    vocabulary = published.vocabulary
    assert list(published.modalities) == [
        *("text", "caption", "rgb", "depth", "normal", "det", "seg", "canny", "dino", "dinolocal"),
        *("clip", "imagebind", "imagebindlocal", "cocodet", "samseg", "samedge"),
        "detect",
    ]
    bases = {"dino": 155_773, "dinolocal": 163_967, "clip": 172_161}
    bases |= {"imagebind": 180_355, "imagebindlocal": 188_549}
    starts = {"rgb": 151_652, "depth": 151_667, "normal": 151_669, "seg": 196_836}
    starts |= {"canny": 196_837, "samseg": 196_838, "samedge": 196_839}
    assert {name: ids.tolist() for name, ids in vocabulary.markers.items()} == {
        **dict.fromkeys(["text", "caption"], [151_644, 151_645]),  # noqa: RUF024
        **{name: [start, 151_653] for name, start in starts.items()},
        **{name: [base + 8192, base + 8193] for name, base in bases.items()},
        **{"det": [155_771, 155_772], "cocodet": [196_834, 196_835]},
    }
    ranges = {name: (base, 8192) for name, base in bases.items()}
    for name, (base, size) in (ranges | {"det": (155_671, 100), "cocodet": (196_743, 91)}).items():
        assert vocabulary.codes[name].tolist() == list(range(base, base + size))
    assert vocabulary.coordinates.ravel().tolist() == list(range(151_671, 155_671))
    assert [len(vocabulary.alphabets[name]) for name in ("det", "cocodet")] == [4100, 4092]
    assert (vocabulary.text_size, vocabulary.size) == (151_671, 196_840)
    assert vocabulary.tokenizer.convert_ids_to_tokens(
        [151_665, 152_678, 155_671, 155_773, 196_743]
    ) == [
        *("<|caption_start|>", "<|y1_007|>", "<|score_00|>", "<|dino_0000|>", "<|coco_cls_00|>"),
    ]


def test_the_published_tensors(published):
    with torch.device("meta"):
        shapes = {name: p.shape for name, p in published.build_model().named_parameters()}
    assert shapes["language_model.lm_head.weight"] == (196_840, 3584)
    lengths = {"dino": 16, "dinolocal": 1024, "clip": 784, "imagebind": 16, "imagebindlocal": 1024}
    assert {name: shape for name, shape in shapes.items() if name.endswith(".embedding")} == {
        f"{name}_pos_embed.embedding": (length, 3584) for name, length in lengths.items()
    }


def test_the_published_coordinate_weights(published):
    scales = published.vocabulary.coordinate_scales()
    x1, y1, x2, y2 = of_coordinates = scales[published.vocabulary.coordinates]
    assert of_coordinates.mean() == pytest.approx(1) and (scales != 1).sum() == 4000
    assert x1[[0, 1, 9]] / x1[10] == pytest.approx([0.005, 0.18, 0.98])
    assert np.array_equal(x1, y1) and np.array_equal(x1[::-1], x2) and np.array_equal(x2, y2)


def test_new_modalities_come_after_the_registrys():
    own = {"sound": {"kind": "codebook", "codes": 2, "length": 3}, "heat": {"kind": "image"}}
    before, after = (ModusModel(modalities=each).modalities for each in ({}, own))
    added = [
        "<|sound_0000|>",
        "<|sound_0001|>",
        "<|sound_start|>",
        "<|sound_end|>",
        "<|heat_start|>",
    ]
    assert token_names(after, 1000) == token_names(before, 1000) + added


def test_a_run_does_not_depend_on_its_registry_file(tmp_path):
    (file := tmp_path / "mine.yaml").write_text("\ufeffheat:\r\n  kind: image\r\n")
    recipe = load_recipe("modus/tiny", [f"model.registry={file}", "model.modalities.heat.vit=no"])
    file.unlink()
    assert restore_recipe(recipe.model_dump(mode="json"), "saved") == recipe
    assert not recipe.model.modalities["heat"].vit


def test_bagels_weights_gain_rows_and_tables(tmp_path):
    overrides = published_overrides(REFERENCE_DIR / "bagel", tmp_path)
    ours = starting_model(small_modus(*overrides)).state_dict()
    bagel = starting_model(build_family(*overrides, recipe="bagel/tiny")).state_dict()
    assert set(ours) - set(bagel) == {"mosaic_pos_embed.embedding"}
    assert all(torch.equal(ours[name][: len(value)], value) for name, value in bagel.items())
    name = "language_model.lm_head.weight"
    torch.testing.assert_close(ours[name][128:], bagel[name].mean(dim=0).expand(116, -1))


def test_new_tokens_do_not_inherit_the_rows_that_padded_bagels_table(tmp_path):
    overrides = published_overrides(REFERENCE_DIR / "bagel", tmp_path)
    names = {"bos_token": ("<|im_start|>", 1), "eos_token": ("<|im_end|>", 2)}
    names |= {"cls_token": ("<|vision_start|>", 3), "sep_token": ("<|vision_end|>", 4)}
    numbered_tokenizer(tmp_path, 100, **names)
    rows = starting_model(small_modus(*overrides)).language_model.lm_head.weight
    torch.testing.assert_close(rows[100:], rows[:100].mean(dim=0).expand(116, -1))


def test_inherited_modalities_are_changed_and_removed(tmp_path):
    changes = "model.modalities={rgb: {column: photo}, objects: null}"
    recipe = load_recipe("modus/tiny", [changes, "data.sources=[a]", "sample.prompts=[]"])
    assert recipe.slots()["rgb"].column == "photo" and "objects" not in recipe.slots()
    (file := tmp_path / "mine.yaml").write_text("a: {kind: text}\nb: {kind: picture}\n")
    with pytest.raises(UserError, match=r"mine\.yaml:2: b: kind"):
        load_recipe("modus/tiny", [f"model.registry={file}"])


def test_trained_tokens_keep_their_meaning(tmp_path):
    small_modus().save_files(tmp_path)
    with pytest.raises(UserError, match="trained with 24"):
        load_family(load_recipe("modus/tiny", ["model.coordinate_bins=100"]), tmp_path)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.modalities.a={kind: codebook, codes: 4}", "needs length"),
        ("model.modalities.a={kind: image, codes: 4}", "does not apply"),
        ("model.modalities.a={kind: text, format: masks}", "one of: text"),
        ("model.modalities.flow={kind: image}", "no modality can be named"),
        ("model.modalities.A={kind: image}", "should match pattern"),
        ("model.modalities.depth.tokens_after=nothing", "must name a modality"),
        ("model.modalities.depth={vit: false, latents: false}", "could not be shown"),
        ("model.modalities.objects.code_name=mosaic", "named like other tokens"),
        ("model.registry=nothing", "neither a file nor a bundled registry"),
        ("data.sources.0.target=dept", "Did you mean 'depth'"),
        ("data.sources.0.conditions=[depth]", "not a modality that can stand here"),
        ("data.sources.0.task=draw", "both a task and a target"),
        ("data.sources.0.target=null", "has conditions, but no target"),
        ("validation.decoders.depth=a", "validation.decoders"),
        ("sample.targets=[heat]", "sample: targets"),
        ("flow.normalize=true", "latent_mean has 3 channels"),
        ("flow.mix_uniform=0.2", "needs 'timesteps: mix'"),
    ],
)
def test_mistakes_are_refused(override, message):
    with pytest.raises(UserError, match=message):
        load_recipe("modus/tiny", [override])
