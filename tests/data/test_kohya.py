"""kohya's folders and dataset.toml. What they mean is taken from its documentation."""

import json
import random
from collections import Counter

import pytest

from ds_train.commands.shards.command import pack
from ds_train.commands.train.preflight import preflight
from ds_train.data.dataset import open_sources
from ds_train.errors import UserError
from ds_train.families import load_family
from tests.helpers import build_planner, image_bytes, write_files

PNG = image_bytes((32, 32))


def images(counts):
    return {f"{folder}/{n}.png": PNG for folder, count in counts.items() for n in range(count)}


def resolved(path, *overrides, recipe="lumina/tiny", **keys):
    source = f"data.sources=[{json.dumps({'path': str(path)} | keys)}]"
    return preflight(recipe, [source, *overrides])[0]


def epochs(recipe, count=1):
    """For each: how often it takes each image, by its folder, its name and its caption."""
    train = recipe.train.model_copy(update={"batch_size": 1})
    family = load_family(recipe.model_copy(update={"train": train}))
    plans = (planner := build_planner(family)).steps(planner.start)
    for _ in range(count):
        visits = [v for _ in range(planner.epoch_size) for v in next(plans).visits]
        yield Counter((v.shard.name, v.key, family.case(v.read()).prompt.text) for v in visits)


def by_caption(recipe):
    return Counter(caption for *_, caption in next(epochs(recipe)).elements())


def test_repeats_make_an_epoch_of_exactly_36_samples(tmp_path):
    write_files(tmp_path, images({"12_a": 2, "3_b": 4}))
    expected = {("12_a", f"{n}.png", "a"): 12 for n in range(2)}
    expected |= {("3_b", f"{n}.png", "b"): 3 for n in range(4)}
    assert list(epochs(resolved(tmp_path), 3)) == [expected] * 3


def test_every_epoch_takes_each_image_as_often_as_its_folder_says(tmp_path):
    rng = random.Random(0)
    for case in range(5):
        counts = {f"{rng.randint(1, 9)}_{name}": rng.randint(1, 4) for name in "abc"}
        folder = write_files(tmp_path / str(case), images(counts))
        for epoch in epochs(resolved(folder, layout="kohya"), 2):
            assert len(epoch) == sum(counts.values())
            assert all(times == int(name[0]) for (name, *_), times in epoch.items())


def test_the_words_caption_only_the_images_that_have_no_file(tmp_path):
    write_files(tmp_path, images({"2_sks_dog": 2}) | {"2_sks_dog/0.txt": "asleep"})
    assert by_caption(resolved(tmp_path)) == {"asleep": 2, "sks_dog": 2}
    assert resolved(tmp_path).data.sources[0].trigger is None
    (tmp_path / "2_sks_dog/0.txt").write_text("asleep, sks_dog")
    assert resolved(tmp_path).data.sources[0].trigger == "sks_dog"


@pytest.mark.parametrize(
    ("folders", "reading"),
    [
        ("10_dog", "repeats"),
        ("5_cat 5_dog", "repeats"),
        ("1_cat 10_dog", "repeats"),
        ("img/1_cat img/2_dog reg/1_pet", "repeats"),
        ("img/9_cat model/sample log", "repeats"),
        ("0_cat 1_dog", "once"),
        ("train/0_cat train/1_dog", "once"),
        ("01_cat 05_dog", "once"),
        ("2023_rome 2024_oslo", "once"),
        ("1_a 2_b 3_c 4_d 5_e 6_f", "once"),
        ("1_cat 2_dog", "unclear"),
        ("0_old 10_dog", "unclear"),
        ("10_dog spare", "unclear"),
    ],
)
def test_numbers_are_repeats_or_class_indices_or_else_a_question(tmp_path, folders, reading):
    write_files(tmp_path, images(dict.fromkeys(folders.split(), 1)))
    if reading == "unclear":
        with pytest.raises(UserError, match=r"'layout: kohya'.*'layout: folders'"):
            resolved(tmp_path)
        assert by_caption(resolved(tmp_path, layout="folders")).total() == 2
        assert by_caption(resolved(tmp_path, layout="kohya")).total() in (3, 10)
    else:
        is_whole = resolved(tmp_path).data.sources[0].path == str(tmp_path)
        assert is_whole == (reading == "once")


def test_a_numbered_folder_may_be_named_itself(tmp_path):
    write_files(tmp_path, images({"a/4_dog": 2, "b/0_cat": 1, "b/1_cow": 1, "b/2_hen": 1}))
    assert by_caption(resolved(tmp_path / "a/4_dog")) == {"dog": 8}
    assert by_caption(resolved(tmp_path / "a/4_dog", repeats=3)) == {"dog": 6}
    assert by_caption(resolved(tmp_path / "a", repeats=3)) == {"dog": 24}
    assert by_caption(resolved(tmp_path / "b/2_hen", default_caption="hen")) == {"hen": 1}


def test_regularisation_images_match_the_subject_and_have_their_own_keys(tmp_path):
    write_files(tmp_path, images({"img/12_dog": 10, "reg/1_animal": 8, "reg/2_pet": 3}))
    recipe = resolved(tmp_path, trigger="sks", prior_loss_weight=0.5, loss_weight=2, flip=True)
    assert by_caption(recipe) == {"sks, dog": 120, "animal": 69, "pet": 51}
    assert [(s.loss_weight, s.flip) for s in recipe.data.sources] == [(2, 1), (1, 1), (1, 1)]
    with pytest.raises(UserError, match="no regularisation images"):
        resolved(tmp_path / "img", prior_loss_weight=0.5)


def test_a_weight_is_shared_among_the_subsets(tmp_path):
    write_files(tmp_path, images({"k/3_a": 2, "k/10_b": 1}))
    both = f"data.sources=[{{path: {tmp_path / 'k'}, weight: 4}}, builtin:scenes]"
    assert [each.weight for each in resolved("x", both).data.sources] == [2.5, 1.5, None]


def test_a_subset_too_small_to_spare_an_image_holds_none_out(tmp_path):
    write_files(tmp_path, images({"img/9_a": 1, "img/5_b": 30, "reg/1_c": 30}))
    sources = resolved(tmp_path, holdout=0.2).data.sources
    assert {s.default_caption: s.holdout for s in sources} == {"a": 0, "b": 0.2, "c": 0}


def test_patterns_to_ignore_start_at_the_root(tmp_path):
    write_files(tmp_path, images({"img/2_a": 3, "img/5_b": 2, "img/9_c": 1}))
    recipe = resolved(tmp_path, ignore=["img/2_a/0.png", "*/9_c/*", "*1.png"])
    assert by_caption(recipe) == {"a": 2, "b": 5}


def test_masks_are_found_by_their_subsets_and_may_move(tmp_path):
    write_files(tmp_path, images({"k/2_a": 1, "k/5_b": 1, "m/2_a": 1, "m/5_b": 1, "flat": 1}))

    def sources(masks):
        family = load_family(recipe := resolved(tmp_path / "k", mask=str(masks)))
        return [
            (each.fingerprint, each.content) for each in open_sources(recipe.data, measurer=family)
        ]

    assert sources(tmp_path / "m") == sources((tmp_path / "m").rename(tmp_path / "moved"))
    with pytest.raises(UserError, match="would get the same mask"):
        sources(tmp_path / "flat")


def test_the_stored_recipe_reads_the_same(tmp_path):
    recipe = resolved(write_files(tmp_path / "k", images({"img/3_a": 2, "reg/1_b": 4})))
    (stored := tmp_path / "recipe.yaml").write_text(recipe.model_dump_json())
    assert preflight(str(stored), [])[0].data == recipe.data


def test_an_earlier_run_keeps_its_reading(tmp_path):
    data = write_files(tmp_path / "data", images({"12_red_fox": 2, "3_b": 4}))
    write_files(tmp_path / "run", {"checkpoints/step-00000001/manifest.json": '{"defaults": 3}'})
    assert by_caption(resolved(data, f"run.dir={tmp_path / 'run'}")) == {"red fox": 2, "b": 4}


def test_any_source_takes_repeats(tmp_path, shards):
    listed = [{"path": str(shards), "limit": 4, "repeats": r} for r in (3, 0.5)]
    first, second = epochs(resolved("x", f"data.sources={json.dumps(listed)}"), 2)
    assert first.total() == 14 and set((first + second).values()) == {7}


def test_shards_are_not_packed_without_the_repeats(tmp_path):
    folder = write_files(tmp_path / "k", images({"12_a": 2, "3_b": 4}))
    with pytest.raises(UserError, match="cannot hold its repeats"):
        pack(folder, tmp_path / "out")
    assert pack(folder, tmp_path / "out", layout="folders").num_packed == 6


TOML = """
[general]
shuffle_caption = true
caption_extension = '.tags'
keep_tokens = 1
enable_bucket = true

[[datasets]]
resolution = [24, 24]
batch_size = 12
keep_tokens = 2

  [[datasets.subsets]]
  image_dir = 'data\\5_dog'
  class_tokens = 'sks dog'
  num_repeats = 3
  caption_prefix = 'best,'
  flip_aug = true

  [[datasets.subsets]]
  is_reg = true
  image_dir = 'reg'
  class_tokens = 'dog'
  keep_tokens = 0
  caption_tag_dropout_rate = 0.5
"""


def toml_file(folder, text=TOML):
    files = images({"data/5_dog": 2, "data/5_dog/rejects": 1, "reg": 1})
    files |= {"data/5_dog/0.tags": "a, b\nanother line", "data/5_dog/0.txt": "not this"}
    return write_files(folder, files | {"dataset.toml": text}) / "dataset.toml"


def test_a_subset_inherits_from_its_dataset_and_from_general(tmp_path, logged):
    recipe = resolved(toml_file(tmp_path, "\ufeff" + TOML.replace("\n", "\r\n")))
    assert by_caption(recipe) == {"best, a, b": 3, "best, sks dog": 3, "dog": 6}
    found = [(s.shuffle_tags, s.keep_tags, s.flip, s.tag_dropout) for s in recipe.data.sources]
    assert found == [(True, 2, True, 0), (True, 0, False, 0.5)]
    assert "rejects/0.png: it lies in a subfolder" in "".join(logged)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("flip_aug", "color_aug", "color_aug = true is not supported"),
        ("flip_aug", "flip_agu", "flip_agu is not supported"),
        ("enable_bucket = true", "enable_bucket = false", "enable_bucket = false is not"),
        ("num_repeats = 3", "num_repeats = '3'", "num_repeats should be of the type int"),
        ("num_repeats = 3", "num_repeats = -3", "num_repeats"),
        ("= 0.5", "= 5", "caption_tag_dropout_rate"),
        ("[24, 24]", "512", r"Set 'data.resolutions=\[512\]'"),
        ("= 12", "= 4", "Set train.batch_size=4"),
        ("'reg'", "'C:\\reg'", "no folder C:.reg on this machine"),
        ("[general]", "[network]", "'network' lies outside"),
        ("[general]", "[general", "invalid TOML"),
        ("datasets.subsets", "datasets.sets", "no dataset config"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(tmp_path, old, new, message):
    with pytest.raises(UserError, match=message):
        resolved(toml_file(tmp_path, TOML.replace(old, new)))


def test_a_family_refuses_the_keys_that_it_lacks(tmp_path):
    with pytest.raises(UserError, match="flip_aug does not apply to nanovlm"):
        resolved(toml_file(tmp_path), recipe="nanovlm/tiny")
    with pytest.raises(UserError, match="resolution does not apply to bagel"):
        resolved(toml_file(tmp_path), recipe="bagel/tiny")
