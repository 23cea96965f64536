"""Where a layout could mean two things, it is resolved rightly or the user is asked."""

import json

import pytest

from ds_train.commands.shards.command import pack
from ds_train.commands.train.preflight import preflight
from ds_train.data.sources.caching import Builders
from ds_train.errors import UserError
from ds_train.families import load_family
from ds_train.trainer.data import open_data
from ds_train.trainer.summary import describe_remarks
from tests.helpers import (
    build_family,
    build_planner,
    image_bytes,
    shards_of,
    visits_of,
    write_files,
    write_tar,
)
from tests.text_helpers import first_epoch, source, write_jsonl

RED, BLUE = image_bytes((32, 32)), image_bytes((32, 32), color="blue")


def started(path, **keys):
    """As far as a new run checks its data. Returns the captions that it would train on."""
    recipe, _ = preflight("lumina/tiny", [source(path, **keys)])
    open_data(load_family(recipe), Builders(), is_resuming=False)
    files = (visit.read().files for visit in visits_of(path, **keys) if not visit.problem)
    return sorted(f["txt"].decode() if "txt" in f else json.loads(f["json"])["text"] for f in files)


def sample(key, caption):
    return {f"{key}.png": RED, f"{key}.txt": caption}


def write_splits(folder, kind):
    """One sample captioned `train`, and one `test`."""
    splits = ("train", "test")
    by_folder = sample("train/a", "train") | sample("test/a", "test")
    rows = [{"image": "a.png", "text": split, "split": split} for split in splits]
    if kind == "folders of images":
        return write_files(folder, by_folder)
    if kind == "folders in a shard":
        return write_tar(folder / "all.tar", by_folder)
    if kind in ("a column", "a column of metadata"):
        table = write_jsonl(write_files(folder, {"a.png": RED}) / "metadata.jsonl", rows)
        return table if kind == "a column" else folder
    for split, row in zip(splits, rows, strict=True):
        if kind == "names of tables":
            write_jsonl(write_files(folder, {"a.png": RED}) / f"{split}.jsonl", [row])
        else:
            name = f"set-{split}-000.tar" if kind == "names of shards" else f"{split}/000.tar"
            write_tar(folder / name, sample("a", split))
    return folder / "*.jsonl" if kind == "names of tables" else folder


@pytest.mark.parametrize(
    "kind",
    [
        *("folders of images", "folders of shards", "folders in a shard"),
        *("names of shards", "names of tables", "a column", "a column of metadata"),
    ],
)
def test_a_test_split_is_never_swept_in(tmp_path, kind):
    path = write_splits(tmp_path / "set", kind)
    with pytest.raises(UserError, match=r"holds test data among the rest.*'split: train'"):
        started(path)
    assert started(path, split="train") == ["train"]
    assert started(path, split="test") == ["test"]
    assert started(path, split="all") == ["test", "train"]


@pytest.mark.parametrize("kind", ["folders of images", "a column"])
def test_nor_is_it_packed(tmp_path, kind):
    path = write_splits(tmp_path / "set", kind)
    with pytest.raises(UserError, match=r"holds test data among the rest.*--split train"):
        pack(path, tmp_path / "out")
    pack(path, tmp_path / "out", split="train")
    assert started(tmp_path / "out") == ["train"]


def test_a_word_that_only_holds_a_splits_name_is_no_split(tmp_path):
    files = sample("test tubes/a", "x") | sample("contest/a", "y") | sample("test", "z")
    assert started(write_files(tmp_path / "images", files)) == ["x", "y", "z"]
    for name in ("latest-0", "interval-1"):
        write_tar(tmp_path / f"shards/{name}.tar", sample("a", name))
    assert started(tmp_path / "shards") == ["interval-1", "latest-0"]


@pytest.mark.parametrize("name", ["cats/captions.csv", "labels.xlsx", "notes/all.jsonl"])
def test_a_list_is_never_passed_over_for_folder_names(tmp_path, name):
    write_files(tmp_path, {"cats/a.png": RED, "dogs/a.png": BLUE, name: "file_name,text\n"})
    with pytest.raises(UserError, match=r"may hold the captions.*'layout: folders'"):
        started(tmp_path)
    assert started(tmp_path, layout="folders") == ["cats", "dogs"]


@pytest.mark.parametrize("name", ["Metadata.CSV", "metadata.tsv", "metadata.json"])
def test_metadata_outranks_folder_names_however_it_is_saved(tmp_path, name):
    listed = json.dumps([{"file_name": "cats/a.png", "text": "asleep"}])
    content = listed if name.endswith("json") else "file_name\ttext\ncats/a.png\tasleep\n"
    assert started(write_files(tmp_path, {"cats/a.png": RED, name: content})) == ["asleep"]


@pytest.mark.parametrize(
    ("before", "after"), [("control/a", "images/a"), ("conditioning_images/a", "a"), ("a_src", "a")]
)
def test_edits_with_one_side_named_are_not_read_as_drawings(tmp_path, before, after):
    write_files(tmp_path, {f"{before}.png": RED, f"{after}.png": BLUE, f"{after}.txt": "bluer"})
    with pytest.raises(UserError, match=r"pair up by name.*'layout: pairs'"):
        started(tmp_path)
    (visit,) = visits_of(tmp_path, layout="pairs")
    files = visit.read().files
    assert (files["src_img.png"], files["edited_img.png"]) == (RED, BLUE)
    assert json.loads(files["json"])["edited_prompt_list"] == ["bluer"]


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("lumina", ("input.png", "output.png")),
        ("lumina", ("png", "edited_img.png")),
        ("lumina", ("png", "jpg")),
        ("bagel", ("png", "jpg")),
    ],
)
def test_a_sample_with_several_candidate_images_is_named(tmp_path, name, fields):
    files = {f"a.{fields[0]}": RED, f"a.{fields[1]}": BLUE, "a.txt": "a blue card"}
    shard = write_tar(tmp_path / "0.tar", files)
    encoded, skipped = first_epoch(build_family(source(shard), recipe=f"{name}/tiny"))
    assert not encoded and "several images" in skipped["a"] and "'columns'" in skipped["a"]
    columns = {"image": fields[1]}
    (visit,) = visits_of(shard, columns=columns)
    assert set(visit.read().files.values()) == {BLUE, b"a blue card"}
    assert first_epoch(build_family(source(shard, columns=columns), recipe=f"{name}/tiny"))[0]


@pytest.mark.parametrize(
    ("appended", "expected"),
    [
        ({"a.txt": "fixed"}, [(RED, b"fixed")]),
        ({"a.png": BLUE}, [(BLUE, b"stale")]),
        (sample("a", "fixed"), [(RED, b"fixed")]),
        ({"a.png": BLUE, "a.txt": "another"}, [(RED, b"stale"), (BLUE, b"another")]),
    ],
)
def test_a_repeated_member_replaces_the_earlier_unless_it_is_another_sample(
    tmp_path, appended, expected
):
    shard = write_tar(tmp_path / "0.tar", [*sample("a", "stale").items(), *appended.items()])
    visits = visits_of(shard)
    files = [visit.read().files for visit in visits if not visit.problem]
    assert [(each["png"], each["txt"]) for each in files] == expected
    assert all(visit.is_filtered for visit in visits if visit.problem)
    assert ("repeats 1 key" in shards_of(shard)[0].summary.note) == (len(expected) == 2)


def test_ignored_files_are_no_samples(tmp_path):
    write_files(tmp_path, sample("a", "kept") | sample("Drafts/b", "left"))
    assert started(tmp_path, ignore="drafts/*") == ["kept"]


def test_blank_and_truncated_captions_are_counted(tmp_path):
    captions = ["", " \n", "short", "long " * 300]
    for number, caption in enumerate(captions):
        write_files(tmp_path, sample(number, caption))
    family = build_family(source(tmp_path))
    lines = " ".join(describe_remarks(family, build_planner(family).survey(10).first))
    assert "2 of the first 4 are blank" in lines and "1 of the first 4 are truncated" in lines
