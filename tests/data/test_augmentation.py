"""A source's triggers, tags, flips, crops and masks, as Lumina and BAGEL get them."""

import io
import itertools
import json
import random

import numpy as np
import pytest
import torch
from PIL import Image

from ds_train.commands.cache.command import cache
from ds_train.commands.train.preflight import preflight
from ds_train.data.augmentation.captions import completed_caption, varied_caption
from ds_train.data.samples import Visit
from ds_train.errors import UserError
from ds_train.families import load_family
from ds_train.families.unified.data.segments import Latents, Text
from ds_train.family import EncoderUse
from ds_train.recipe.data_schema import ImageSource
from tests.commands.check.helpers import Page, checked
from tests.families.lumina.conftest import encoders, gemma, vae  # noqa: F401
from tests.families.unified.helpers import SMALL
from tests.helpers import build_family, build_planner, write_files, write_tar

CPU = torch.device("cpu")
SQUARE = ["data.resolutions=[{size: 16, buckets: [16]}]", "captions.dropout=0", "data.workers=0"]


def png(pixels):
    Image.fromarray(np.asarray(pixels, np.uint8)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def ramp(width=16, height=16):
    """Red counts the columns, and the alpha channel marks the left quarter."""
    pixels = np.zeros((height, width, 4), np.uint8)
    pixels[:, :, 0], pixels[:, : width // 4, 3] = np.arange(width) * 4, 255
    return pixels


def source(path, **keys):
    return f"data.sources=[{json.dumps({'path': str(path)} | keys)}]"


def encoded(family, count=24):
    planner = build_planner(family)
    visits = (visit for plan in planner.steps(planner.start) for visit in plan.visits)
    return [family.encode(visit.read()) for visit in itertools.islice(visits, count)]


def caption(text, number=0, **keys):
    settings = ImageSource(path="x", **keys)
    visit = Visit(None, 0, "", {}, 0, (number,), settings=settings)
    return varied_caption(completed_caption(text, settings), visit)


@pytest.mark.parametrize(
    ("text", "keys", "expected"),
    [
        ("a dog", {"trigger": "sks"}, "sks, a dog"),
        ("", {"trigger": "sks,"}, "sks"),
        ("a sks dog", {"trigger": "sks"}, "a sks dog"),
        ("two masks", {"trigger": "sks"}, "sks, two masks"),
        ("一只小白狗", {"trigger": "小白"}, "一只小白狗"),
        ("cat", {"trigger": "c.t", "caption_prefix": "a", "caption_suffix": "!"}, "c.t, a cat !"),
        ("a,b,, c", {"keep_tags": 2, "tag_dropout": 1}, "a, b"),
        ("a, my sks, c", {"trigger": "sks", "tag_dropout": 1}, "my sks"),
    ],
)
def test_captions(text, keys, expected):
    assert caption(text, **keys) == expected


def test_tags_are_shuffled_and_dropped_behind_the_kept_ones():
    rng, num_free, num_shown, num_moved = random.Random(0), 0, 0, 0
    for number in range(400):
        tags, kept = [f"tag {n}" for n in range(rng.randint(1, 9))], rng.randint(1, 3)
        keys = {"shuffle_tags": True, "keep_tags": kept, "tag_dropout": 0.25}
        shown = caption(",".join(tags), number, **keys).split(", ")
        assert shown[:kept] == tags[:kept] and len(set(shown) & set(tags)) == len(shown)
        num_free, num_shown = num_free + len(tags[kept:]), num_shown + len(shown[kept:])
        num_moved += shown != sorted(shown)
    assert num_shown / num_free == pytest.approx(0.75, abs=0.04) and num_moved > 100


def test_the_mask_follows_each_flip_and_crop_and_the_noise_stays(tmp_path):
    write_files(tmp_path, {"a.png": png(ramp(32)), "a.txt": "a"})
    keys = {"flip": True, "random_crop": True, "mask": "alpha"}
    examples = encoded(build_family(*SQUARE, source(tmp_path, **keys)), 60)
    for example in examples:
        columns = example.image[:, :, 0].long() // 4
        assert example.mask.equal((columns < 8).float())
        assert columns[0].diff().abs().eq(1).all()  # nothing was laid on white
    rows = [example.image[0, :, 0] for example in examples]
    assert 15 < sum(row[0] > row[-1] for row in rows) < 45
    assert len({int(row.min()) for row in rows}) > 12
    plain = encoded(build_family(*SQUARE, source(tmp_path)), 60)
    assert all(
        a.views[0].noise.equal(b.views[0].noise) for a, b in zip(examples, plain, strict=True)
    )


@pytest.mark.parametrize("name", ["lumina", "bagel"])
def test_only_what_the_mask_marks_is_learnt(tmp_path, name):
    mask = ramp(32, 32)[:, :, 3]
    files = {"a.png": png(ramp(32, 32)[:, :, :3]), "a.txt": "a", "masks/a.bmp": png(mask)}
    own = [*SMALL, "images.latents={min_side: 16, max_side: 16}"] if name == "bagel" else SQUARE
    keys = source(write_files(tmp_path, files), mask=str(tmp_path / "masks"), flip=True)
    family = build_family(*own, keys, recipe=f"{name}/tiny")
    family.load_encoders(CPU, torch.float32)
    model, outputs = family.build_model(), []
    for key, parameter in model.named_parameters():
        parameter.data = family.initial_value(key, parameter.shape, torch.Generator())
    last = model.llm2vae if name == "bagel" else model.final_layer.linear
    last.register_forward_hook(lambda _, __, output: outputs.append(output))
    sides = set()
    for example in encoded(family, 8):
        loss = family.losses(model, family.prepare(family.collate([example]))).sums["flow"]
        (gradient,) = torch.autograd.grad(loss, outputs[-1])
        side = int(len(gradient) ** 0.5)
        learnt = gradient.abs().sum(dim=1).view(side, side).sum(dim=0).nonzero().flatten().tolist()
        pixels = example[-1].canvas.pixels if name == "bagel" else example.image
        sides.add(is_flipped := bool(pixels[0, 0, 0] > pixels[0, -1, 0]))
        inside = range(side - side // 4, side) if is_flipped else range(side // 4)
        assert set(inside) <= set(learnt) and len(learnt) <= len(inside) + 1
    assert sides == {False, True}


def test_a_mask_that_cannot_be_meant_skips_its_sample(tmp_path):
    image, files = png(ramp()[:, :, :3]), {}
    for key, mask in {
        "fine": np.full((8, 8), 9),
        "ones": np.ones((16, 16)),
        "wide": ramp(32),
    }.items():
        files |= {f"{key}.png": image, f"{key}.txt": "a", f"{key}.mask.png": png(mask)}
    shard = write_tar(tmp_path / "a.tar", files | {"none.png": image, "none.txt": "a"})
    settings = [*SQUARE, source(shard, mask="file"), "data.max_skipped=1"]
    report = checked(tmp_path / "run", *settings, decode=9)
    reasons = {skip.key: skip.reason for group in report.skipped for skip in group}
    assert reasons.keys() == {"ones", "wide", "none"} and "32x16 mask" in reasons["wide"]


def test_small_images_keep_their_size(tmp_path):
    sizes = {"a": (21, 13), "b": (100, 100), "c": (3, 50)}
    write_files(tmp_path, {f"{key}.png": png(ramp(*size)) for key, size in sizes.items()})
    keys = source(tmp_path, upscale=False, default_caption="x")
    survey = build_planner(build_family("data.resolutions=[32]", keys)).survey(3)
    assert {bucket for _, bucket in survey.buckets} == {"20x12", "32x32"}
    assert "side below 4 pixels" in survey.skipped[0].reason
    large = "images.latents={min_side: 24, max_side: 24}"
    bagel = build_family(*SMALL, large, keys, recipe="bagel/tiny")
    shapes = {segments[-1].canvas.pixels.shape[1::-1] for segments in encoded(bagel, 3)}
    assert (24, 24) in shapes and any(16 <= w <= 21 and 8 <= h <= 13 for w, h in shapes)


def test_a_unified_model_reads_the_varied_caption_and_refuses_other_tasks(tmp_path):
    write_files(tmp_path, {"a.png": png(ramp()), "a.txt": "red, green, blue"})
    keys = source(tmp_path, trigger="circle", shuffle_tags=True, caption_dropout=0)
    family = build_family(*SMALL, keys, recipe="bagel/tiny")
    samples = encoded(family)
    assert all([*map(type, segments)] == [Text, Latents] for segments in samples)
    texts = {family.vocabulary.decode(text.ids[1:-1].tolist()) for text, _ in samples}
    assert len(texts) > 3 and all(text.startswith("circle,") for text in texts)
    with pytest.raises(UserError, match="flip is for captioned images"):
        build_family(source("builtin:edits", flip=True, task="edit"), recipe="bagel/tiny")
    edits = build_family(*SMALL, source("builtin:edits", flip=True, limit=2), recipe="bagel/tiny")
    assert "no captioned image" in build_planner(edits).survey(2).skipped[0].reason


@pytest.mark.parametrize(
    ("keys", "running"),
    [
        ({"flip": True, "trigger": "red", "upscale": False}, ""),
        ({"flip": True, "shuffle_tags": True}, "the text encoder"),
        ({"flip": True, "random_crop": True}, "the VAE"),
    ],
)
def test_a_cache_gives_the_same_inputs(tmp_path, encoders, logged, keys, running):  # noqa: F811
    files = {"a.png": png(ramp(40, 24)), "a.txt": "a, of, picture", "b.png": png(ramp(12, 12))}
    files |= {
        "b.txt": "something",
        "m/a.png": png(ramp(40, 24)[:, :, 3]),
        "m/b.png": files["b.png"],
    }
    data, out = write_files(tmp_path / "data", files), tmp_path / "cache"
    own = [*SQUARE, *encoders, source(data, mask=str(data / "m"), **keys), f"run.dir={tmp_path}/r"]
    recipe, _ = preflight("lumina/tiny", own)
    cache(recipe, out, fp32=True)
    assert ("must still run" in "".join(logged)) == bool(running) and running in "".join(logged)

    def inputs(recipe, is_cached):
        family = load_family(recipe)
        family.load_encoders_for(EncoderUse(is_cached=is_cached), CPU, torch.float32)
        prepared = family.prepare(family.collate(encoded(family, 12)))
        return prepared.latents, prepared.captions, prepared.mask

    cached, _ = preflight(str(out / "recipe.yaml"), [])
    torch.testing.assert_close(inputs(cached, True), inputs(recipe, False))
    with pytest.raises(UserError, match="flip: true -> unset"):
        inputs(preflight(str(out / "recipe.yaml"), ["data.sources.0.flip=false"])[0], True)


def test_the_page_shows_them_and_states_the_system_prompt_once(tmp_path):
    data = write_files(tmp_path / "data", {"9_dog/a.png": png(ramp(32)), "9_dog/a.txt": "x, y"})
    keys = {"trigger": "sks", "shuffle_tags": True, "flip": True, "random_crop": True}
    own = [source(data, mask="alpha", loss_weight=0.5, **keys), "captions.system_prompt=base"]
    checked(tmp_path, *SQUARE, *own, samples=9)
    text = Page(tmp_path).text()
    assert text.count("You are an assistant") == 1
    assert text.count("loss mask") == text.count("loss weight 0.5") == 9
    assert all(each in text for each in ("sks, x, y", "sks, y, x", "flipped, random crop"))
