"""A run from a cache is the run from its source."""

import itertools
import json
import shutil
import tarfile

import numpy as np
import pytest
import torch
import webdataset
from filelock import FileLock

from ds_train.commands.cache.command import cache
from ds_train.commands.cache.encoding import Encoder
from ds_train.data.encoded import stored_tensors
from ds_train.errors import UserError
from ds_train.families import load_recipe
from tests.families.lumina.conftest import encoders, gemma, vae  # noqa: F401
from tests.families.unified.helpers import SMALL, write_mixture
from tests.families.unified.modus.helpers import sources, write_scenes
from tests.helpers import build_family, build_planner, image_bytes, read_lines, train

pytestmark = pytest.mark.timeout(200)


@pytest.fixture(scope="module")
def settings(tmp_path_factory, small, shards, encoders):  # noqa: F811
    """Shards and a plain folder, each with a hold-out, and an image that breaks off."""
    folder = tmp_path_factory.mktemp("pictures")
    for number in range(9):
        picture = image_bytes((30 + number, 20), "BMP", (25 * number, 0, 99))
        (folder / f"{number}.v1.bmp").write_bytes(picture[: 200 if number == 3 else None])
        (folder / f"{number}.v1.txt").write_text("a red picture\n" + "of something " * number)
    listed = [
        {"path": str(shards), "holdout": 0.2, "limit": 30},
        {"path": str(folder), "holdout": 0.3, "lines": "each"},
    ]
    return [*small, *encoders, f"data.sources={json.dumps(listed)}", "train.steps=8"]


@pytest.fixture(scope="module")
def cached(tmp_path_factory, settings):
    cache(load_recipe("lumina/tiny", settings), out := tmp_path_factory.mktemp("cache"))
    return out


def test_the_losses_are_those_of_the_source(tmp_path, settings, cached):
    previews = "sample.prompts=[a picture]"
    plain = train(tmp_path / "plain", *settings, previews)
    run = train(tmp_path / "run", previews, "data.workers=1", recipe=cached / "recipe.yaml")
    np.testing.assert_allclose(run.curve(), plain.curve(), rtol=1e-3)
    found, expected = (read_lines(each.path / "validation.jsonl") for each in (run, plain))
    assert found[-1]["loss"] == pytest.approx(expected[-1]["loss"], rel=1e-3)
    found, expected = (read_lines(each.path / "skipped.jsonl") for each in (run, plain))
    assert [s["key"] for s in found] == [s["key"] for s in expected] != []
    assert run.checkpoint.manifest.sources == plain.checkpoint.manifest.sources
    assert list(run.path.glob("samples/*.png"))


def first_inputs(family, steps=3):
    family.load_encoders(torch.device("cpu"), torch.float32)
    planner = build_planner(family)
    plans = itertools.islice(planner.steps(planner.start), steps)
    visits = [visit for plan in plans for visit in plan.visits]
    return family.prepare(family.collate([family.encode(visit.read()) for visit in visits]))


def test_cached_and_plain_sources_mix(tmp_path, small, shards, encoders):  # noqa: F811
    cache(load_recipe("lumina/tiny", [*small, *encoders]), tmp_path, fp32=True)
    found, expected = (
        first_inputs(build_family(*small, *encoders, f"data.sources=[{path}, {shards}]"))
        for path in (tmp_path, shards)
    )
    for name in ("latents", "captions"):  # the pack is in another order
        ours, theirs = (getattr(each, name).flatten().sort().values for each in (found, expected))
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["bagel", "modus"])
def test_a_unified_model_draws_from_the_cached_posterior(tmp_path, vae, name):  # noqa: F811
    if name == "modus":
        data = sources(write_scenes(tmp_path / "a.tar", 4), "depth", "det")
    else:
        data = write_mixture(tmp_path)
    settings = [*SMALL, data, f"encoders.vae={{path: {vae}, channels: 4, stride: 2}}"]
    settings += ["model.latents.patch_size=2", "train.batch_size=4"]
    cache(load_recipe(f"{name}/tiny", settings), tmp_path / "out", fp32=True)
    _, expected = first_inputs(build_family(*settings, recipe=f"{name}/tiny"))
    batch, found = first_inputs(build_family(recipe=tmp_path / "out/recipe.yaml"))
    assert any(bucket.posteriors is not None for bucket in batch.images.buckets)
    torch.testing.assert_close(found.latents, expected.latents, atol=1e-5, rtol=0)


def test_masks_in_drawn_colours_do_not_fill_the_cache(tmp_path, vae):  # noqa: F811
    settings = [*SMALL, sources(write_scenes(tmp_path / "a.tar", 4), "seg"), "train.batch_size=4"]
    settings += [f"encoders.vae={{path: {vae}, channels: 4, stride: 2}}"]
    cache(load_recipe("modus/tiny", [*settings, "model.latents.patch_size=2"]), tmp_path / "out")
    planner = build_planner(build_family(recipe=tmp_path / "out/recipe.yaml"))
    visits = next(planner.steps(planner.start)).visits
    assert 1 <= max(len(stored_tensors(visit.read())) for visit in visits) <= 8  # of up to 26


def test_other_encoders_or_buckets_are_refused(tmp_path, cached, vae, gemma):  # noqa: F811
    def planner(*overrides):
        return build_planner(build_family(*overrides, recipe=cached / "recipe.yaml"))

    moved = shutil.copytree(vae, tmp_path / "vae"), shutil.copytree(gemma, tmp_path / "text")
    paths = [f"encoders.vae.path={moved[0]}", f"encoders.text.path={moved[1]}"]
    assert planner(*paths, "captions.dropout=0.5", "data.resolutions.1.share=3").epoch_size
    for file in tmp_path.rglob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:-1] + b"\1")
    for override in [*paths, "data.resolutions=[32]", "captions.system_prompt=none"]:
        key = override.partition("=")[0].replace("vae.path", "vae")
        with pytest.raises(UserError, match=f"other settings:\n  {key}: "):
            planner(override)
    with pytest.raises(UserError, match="family: lumina -> unset"):
        build_planner(build_family(f"data.sources=[{cached}]", recipe="nanovlm/tiny"))


def test_it_goes_on_where_it_was_cut_off(tmp_path, settings, cached, monkeypatch, capsys):
    recipe, samples = load_recipe("lumina/tiny", settings), Encoder.samples

    def interrupted(self, shard, rows):
        for row, files in zip(rows, samples(self, shard, rows), strict=True):
            if row == 17 and rows.step == 1:
                raise KeyboardInterrupt
            yield files

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Encoder, "samples", interrupted)
        cache(recipe, tmp_path)
    with pytest.raises(UserError, match=r"has no \.tar shards"):
        build_planner(build_family(*settings, f"data.sources=[{tmp_path}]"))
    with pytest.raises(UserError, match=r"other data\.resolutions"):
        cache(load_recipe("lumina/tiny", [*settings, "data.resolutions=[32]"]), tmp_path)
    (part,) = tmp_path.rglob("*.part")
    part.write_bytes(part.read_bytes()[:-700])
    with FileLock(part.with_suffix(".lock")):
        cache(recipe, tmp_path)
    assert "16 are there already.\nWrote shard 2 of 3" in (said := capsys.readouterr().out)
    assert "Another copy" in said
    cache(recipe, tmp_path)
    for file in cached.glob("*/*.tar"):
        with tarfile.open(file) as whole, tarfile.open(tmp_path / file.relative_to(cached)) as tar:
            assert [(m.name, m.size) for m in tar] == [(m.name, m.size) for m in whole]


def test_damage_is_named_and_repaired(tmp_path, settings, cached, capsys):
    recipe, out = load_recipe("lumina/tiny", settings), shutil.copytree(cached, tmp_path / "out")
    first, *_, last = sorted(out.glob("*/*.tar"))
    sizes = first.stat().st_size, last.stat().st_size
    first.write_bytes(first.read_bytes()[:5000])
    last.write_bytes(last.read_bytes().replace(b'"identity"', b'"identiti"'))
    with pytest.raises(UserError, match="is damaged"):
        build_planner(build_family(*settings, f"data.sources=[{last}]"))
    cache(recipe, out)
    assert (first.stat().st_size, last.stat().st_size) == sizes
    assert b"identiti" not in last.read_bytes()
    assert "That recipe differs" in capsys.readouterr().out  # it names the folder before the copy
    (out / "recipe.yaml").unlink()
    cache(recipe, out, dry_run=True)
    assert not (out / "recipe.yaml").exists()
    for text in ('{"vers', "{}", "[]"):
        (out / "cache.json").write_text(text)
        with pytest.raises(UserError, match=r"cache\.json is damaged"):
            cache(recipe, out)


def test_a_cache_inside_its_source_is_refused(tmp_path, small):
    for path in (tmp_path, f"{tmp_path}/*"):
        with pytest.raises(UserError, match="lies in the source"):
            cache(load_recipe("lumina/tiny", [*small, f"data.sources=['{path}']"]), tmp_path / "c")


def test_the_size_is_announced_and_webdataset_reads_the_shards(tmp_path, settings, cached, capsys):
    cache(load_recipe("lumina/tiny", settings), tmp_path / "out", dry_run=True)
    announced = float(capsys.readouterr().out.split("about ")[1].split(" kB")[0])
    files = sorted(map(str, cached.glob("*/*.tar")))
    real = sum(file.stat().st_size for file in cached.glob("*/*.tar")) / 1000
    assert announced == pytest.approx(real, rel=0.15) and not (tmp_path / "out").exists()
    samples = list(webdataset.WebDataset(files, shardshuffle=False))
    assert len(samples) == 39 and sum("encoded.safetensors" in each for each in samples) == 38


def test_a_family_without_frozen_encoders_says_so(tmp_path):
    with pytest.raises(UserError, match="no frozen encoder"):
        cache(load_recipe("llada2/tiny"), tmp_path)
