"""People's own folders and lists, read in place and packed."""

import json
import os
import random
import shutil

import datasets
import pytest

from ds_train.commands.shards.command import pack
from ds_train.commands.train.preflight import preflight
from ds_train.data.dataset import open_sources, visits_in_order
from ds_train.data.records.captions import DEFAULT_FIELDS, find_captions
from ds_train.errors import UserError
from ds_train.families.unified.data.documents import DocumentReader, Role
from tests.commands.check.helpers import refused
from tests.helpers import build_family, image_bytes, train, write_files
from tests.text_helpers import first_epoch, source

A, B, C = (image_bytes((width, 8)) for width in (8, 9, 10))


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def opened(path, **keys):
    recipe, _ = preflight("lumina/tiny", [source(path, **keys)])
    return open_sources(recipe.data)[0]


def visits(path, **keys):
    return list(visits_in_order([opened(path, **keys)]))


def usable(path, **keys):
    """Each sample's files, by the name of its source."""
    samples = [visit.read().files for visit in visits(path, **keys) if not visit.problem]
    return {json.loads(files["json"])["source"]: dict(files) for files in samples}


def captions(samples):
    return {name: find_captions(files, DEFAULT_FIELDS)[1] for name, files in samples.items()}


def both_ways(path, out, **keys):
    in_place = usable(path, **keys)
    pack(path, out, **keys)
    assert usable(out) == in_place
    return in_place


@pytest.mark.parametrize(
    ("files", "keys", "expected"),
    [
        (
            {"a.PNG": A, "a.TXT": "\ufeffone \r\n", "x/b.v2.png": B, "x/b.v2.png.txt": "two"}
            | {"c.png": C, "c.json": '{"caption": ["3", "iii"]}', "._a.png": "fork"},
            {},
            {"a.PNG": ["one"], "x/b.v2.png": ["two"], "c.png": ["3", "iii"]},
        ),
        ({"a.png": A, "metadata.csv": "File Name,Text\na.png,one"}, {}, {"a.png": ["one"]}),
        ({"a.png": A, "metadata.csv": "filename,text\na.png,one"}, {}, {"a.png": ["one"]}),
        ({"a.png": A, "a.caption": "one\nde=eins\n"}, {"lines": "first"}, {"a.png": ["one"]}),
        ({"a.png": A, "a.txt": "1\r\n\r\ni\r\n"}, {"lines": "each"}, {"a.png": ["1", "i"]}),
        ({"a.png": A, "a.txt": b"caf\xe9"}, {"encoding": "cp1252"}, {"a.png": ["café"]}),
        ({"\udce9.png": A, "\udce9.txt": "one"}, {}, {"\udce9.png": ["one"]}),
        (
            {"a.png": A, "metadata.jsonl": "\ufeff" + jsonl({"file_name": "a.png", "text": "one"})}
            | {"x/b.png": B, "x/Metadata.CSV": 'File_Name;Caption\r\nb.png ;"2; ii"\r\n;\r\n'},
            {},
            {"a.png": ["one"], "x/b.png": ["2; ii"]},
        ),
        (
            {"x/a.png": A, "metadata.csv": 'file_name,captions\nx\\a.png,"[""1"", ""i""]"\n'},
            {},
            {"x\\a.png": ["1", "i"]},
        ),
        (
            {"0_red_fox/a.png": A, "birds/001.Albatross/b.png": B, "README.txt": "mine"},
            {},
            {"0_red_fox/a.png": ["red fox"], "birds/001.Albatross/b.png": ["Albatross"]},
        ),
        ({"a.png": A, "a.txt": "ignored"}, {"layout": "folders"}, {"a.png": ["my dog"]}),
    ],
)
def test_a_folder_and_its_shards_hold_the_same_samples(tmp_path, files, keys, expected):
    folder = write_files(tmp_path / "my dog", files)
    assert captions(both_ways(folder, tmp_path / "out", **keys)) == expected


@pytest.mark.parametrize(
    "files",
    [
        {"source/a.png": A, "target/a.jpg": B, "target/a.txt": "widen"},
        {"Before/x/a.png": A, "After/x/a.png": B, "instructions/x/a.txt": "\ufeffwiden\r\n"},
        {"a_input.png": A, "a_output.png": B, "a.json": '{"edit_prompt": "widen"}'},
        {"1/source.png": A, "1/target.png": B, "1/prompt.txt": "widen"},
        {"a.png": A, "b.png": B, "metadata.csv": "before,after,prompt\na.png,b.png,widen\n"},
    ],
)
def test_edit_pairs(tmp_path, files):
    folder = write_files(tmp_path / "in", files)
    assert len(both_ways(folder, tmp_path / "out")) == 1
    for path in (folder, tmp_path / "out"):
        recipe, _ = preflight("bagel/tiny", [source(path)])
        (visit,) = visits_in_order(open_sources(recipe.data))
        reader = DocumentReader(sample := visit.read(), recipe)
        steps = reader.entries(reader.task("auto"))
        found = [(role, sample.files.get(option, option)) for role, (option,) in steps]
        assert found == [(Role.GIVEN, A), (Role.PROMPT, "widen"), (Role.DRAWN, B)]


def test_llava_json_teaches_the_same_when_packed(tmp_path):
    def record(question, **images):
        turns = [{"from": "human", "value": question}, {"from": "gpt", "value": "yes"}]
        return {"id": "007", **images, "conversations": turns}

    records = [
        record("<image>\nOne?", image="x/a.png"),
        record("<image><image>Two?", image=["x/a.png", "b.png"]),
        record("None at all?"),
    ]
    write_files(tmp_path, {"coco/x/a.png": A, "coco/b.png": B, "llava.json": json.dumps(records)})
    assert not pack(tmp_path / "llava.json", tmp_path / "out", root=tmp_path / "coco").skipped

    def taught(path, **keys):
        encoded, skipped = first_epoch(build_family(source(path, **keys), recipe="nanovlm/tiny"))
        assert len(encoded) == 3 and not skipped
        return sorted(map(repr, encoded.values()))

    assert taught(tmp_path / "out") == taught(tmp_path / "llava.json", root=str(tmp_path / "coco"))


def test_a_meta_file_with_roots_and_a_ratio(tmp_path):
    many = [{"path": f"{n}.png", "prompt": str(n)} for n in range(10)]
    meta = "META:\n- {path: a.json, type: x, root: pictures, ratio: 0.35}\n- path: lists/b.jsonl\n"
    files = {f"pictures/{n}.png": A for n in range(10)} | {"b.png": B, "data.YML": meta}
    files["a.json"] = json.dumps(many)
    files["lists/b.jsonl"] = jsonl({"image_path": "b.png", "super_high_quality_caption": "fine"})
    samples = both_ways(write_files(tmp_path, files) / "data.YML", tmp_path / "out")
    kept = {record["path"]: [record["prompt"]] for record in random.Random(0).sample(many, 3)}
    assert captions(samples) == kept | {"b.png": ["fine"]}
    assert find_captions(samples["b.png"], DEFAULT_FIELDS)[0] == "json.super_high_quality_caption"


def test_the_columns_of_metadata_can_be_renamed(tmp_path):
    write_files(tmp_path, {"a.png": A, "metadata.csv": "Photo,Title,text\na.png,one,not this\n"})
    renamed = usable(tmp_path, columns={"image": "Photo", "caption": "Title"})
    assert captions(renamed) == {"a.png": ["one"]}


def test_stored_images_are_packed_byte_for_byte(tmp_path):
    photo = image_bytes(format="JPEG")
    rows = {"picture": [{"bytes": photo, "path": None}], "text": ["one"]}
    table = datasets.Dataset.from_dict(rows).cast_column("picture", datasets.Image())
    table.to_parquet(tmp_path / "in/a.parquet")
    pack(tmp_path / "in", tmp_path / "out")
    (files,) = usable(tmp_path / "out").values()
    assert (files["jpg"], files["txt"]) == (photo, b"one")


@pytest.mark.parametrize(
    ("files", "skipped", "passed_over"),
    [
        (
            {"a.png": A, "a.txt": "a", "bare.png": A, "cut.png": "x", "cut.txt": "a", "old.png": A}
            | {"old.txt": b"\xe9", "lone.txt": "a", "phone.CR2": "x", "a.svg": "its twin"},
            ["bare.png", "cut.png", "old.png"],
            ["lone.txt", "phone.CR2"],
        ),
        (
            {"a.png": A, "new.png": A, "metadata.csv": "file_name,text\na.png,a\ngone.png,b\n,c"},
            ["gone.png", "metadata.csv:4"],
            ["new.png"],
        ),
        ({"cat/a.png": A, "cat/b.psd": "x"}, [], ["cat/b.psd"]),
        (
            {f"{side}/{name}.png": A for side in ("src", "tgt") for name in "ab"}
            | {"a.txt": "a", "src/c.png": A, "cover.png": A},
            ["src/c.png", "tgt/b.png"],
            ["cover.png"],
        ),
    ],
)
def test_nothing_is_left_out_in_silence(tmp_path, files, skipped, passed_over, logged):
    folder = write_files(tmp_path / "in", files)
    assert sorted(visit.key for visit in visits(folder) if visit.problem) == skipped
    assert f"{len(passed_over)} file(s) are ignored, such as {passed_over[0]}" in logged[1]
    report = pack(folder, tmp_path / "out")
    assert [skip["name"] for skip in report.skipped] == sorted(skipped + passed_over)
    assert report.num_packed == 1


def test_shards_outrank_the_images_beside_them_and_say_so(tmp_path, logged):
    pack(write_files(tmp_path, {"a.png": A, "a.txt": "a"}), tmp_path / "shards")
    write_files(tmp_path, {"b.png": B, "b.txt": "b"})
    assert opened(tmp_path).num_samples == 1 and "Only the .tar files" in logged[0]
    assert opened(tmp_path, layout="files").num_samples == 2


def test_a_pattern_takes_each_image_once(tmp_path):
    write_files(
        tmp_path, {f"{at}/a.{end}": A for at in ("x", "x/y", "z") for end in ("png", "txt")}
    )
    assert len(visits(f"{tmp_path}/**/")) == len(visits(f"{tmp_path}/{{x,x/y,z}}")) == 3


PAIR = {"a.png": A, "a.txt": "a"}


@pytest.mark.parametrize(
    ("files", "path", "keys", "message"),
    [
        ({"images/a.png": A}, "", {}, "no image in .* has a caption .* 'layout: folders'"),
        ({"cat/a.png": A, "list.csv": ""}, "", {}, r"If .*list\.csv holds the captions"),
        ({"train/cat/a.png": A, "Test/cat/a.png": A}, "", {}, "holds test data .* Test/cat"),
        (PAIR, "", {"layout": "metadata"}, "has no metadata.jsonl or metadata.csv"),
        (PAIR, "", {"layout": "pairs"}, "holds no pairs"),
        (PAIR, "", {"root": "."}, "'root' does not apply"),
        (PAIR, "", {"columns": {"image": "a"}}, "'columns' does not apply .* 'files'"),
        (PAIR, "*.png", {}, "For images, name their folder"),
        ({"a.jsonl": "{}"}, "a.jsonl", {"lines": "first"}, "'lines' does not apply"),
        ({"metadata.jsonl": "{,"}, "", {}, r"metadata\.jsonl:1: .* not valid JSON"),
        ({"a.png": A, "metadata.csv": "photo,text\na.png,a"}, "", {}, "no record names an image"),
        ({"metadata.jsonl": "", "metadata.csv": ""}, "", {}, "has both"),
        ({"m.yaml": "family: lumina"}, "m.yaml", {}, "has no 'META' list"),
        ({"m.yaml": "META:\n- path: a.json"}, "m.yaml", {}, r"m\.yaml:2: path: there is no file"),
        ({"m.yaml": "META:\n- {path: a, ration: 1}"}, "m.yaml", {}, "ratio'"),
    ],
)
def test_refusals(tmp_path, files, path, keys, message):
    with pytest.raises(UserError, match=message):
        opened(write_files(tmp_path, files) / path, **keys)


def numbered(folder, count):
    pictures = {f"{n}.png": image_bytes((8 + n, 8)) for n in range(count)}
    return write_files(folder, pictures | {f"{n}.txt": f"a {n}\nmore" for n in range(count)})


BMP = image_bytes(format="BMP")
PAIR = {"a_source.bmp": BMP, "a_target.bmp": BMP, "a.txt": "invert it"}
RECORD = {"file_name": "a.bmp", "text": "a"}


@pytest.mark.parametrize(
    ("layout", "files", "released"),
    [
        ("files", {"a.bmp": BMP, "a.txt": "a", "b.bmp": BMP}, "9e1e0983cb52"),
        ("files", {"a.bmp": BMP, "a.txt": "a", "b.bmp": BMP, "b.txt": b"caf\xe9"}, "1ecbea78f52d"),
        ("pairs", PAIR | {"b_source.bmp": BMP}, "633a2f2699c9"),
        (
            "pairs",
            PAIR | {f"b_{side}.bmp": BMP for side in ("src", "source", "target")},
            "50c3dc80439f",
        ),
        (
            "metadata",
            {"a.bmp": BMP, "metadata.jsonl": jsonl(RECORD, {"image": {"path": 3}})},
            "8da7d9d481d4",
        ),
    ],
)
def test_rewording_why_a_sample_is_skipped_keeps_the_fingerprint(tmp_path, layout, files, released):
    """Stored runs hold these fingerprints, which cover the reasons."""
    assert opened(write_files(tmp_path, files), layout=layout).fingerprint.startswith(released)


def test_the_fingerprint_follows_the_samples_and_not_the_place(tmp_path):
    folder = numbered(tmp_path / "a", 3)
    prints = [opened(folder).fingerprint]
    os.utime(folder / "0.png", (0, 0))
    write_files(folder, {"notes.md": "x", "0.ogg": "x", "LICENCE.txt": "x"})
    assert opened(shutil.copytree(folder, tmp_path / "b")).fingerprint == prints[0]
    prints.append(opened(folder, lines="first").fingerprint)
    for change in ({"0.txt": "A 0\nmore"}, {"1.png": image_bytes((90, 70))}, {"3.png": A}):
        prints.append(opened(write_files(folder, change)).fingerprint)
    (folder / "2.png").unlink()
    assert len({*prints, opened(folder).fingerprint}) == 6
    (replaced,) = (visit for visit in visits(folder) if visit.key == "1.png")
    assert replaced.members["png"].width == 90


def test_a_image_keeps_its_side_of_a_holdout(tmp_path):
    def held_out():
        recipe, _ = preflight("lumina/tiny", [source(tmp_path, holdout=0.3)])
        (training,) = open_sources(recipe.data)
        trained = {visit.key for visit in visits_in_order([training])}
        return {f"{n}.png" for n in range(20)} - trained

    numbered(tmp_path, 20)
    before = held_out()
    write_files(numbered(tmp_path, 30), {f"{n}.txt": "mended" for n in range(30)})
    assert before and held_out() == before


def test_the_number_of_workers_changes_no_byte(tmp_path):
    folder = numbered(tmp_path / "in", 40)
    for workers in (1, 3):
        pack(folder, tmp_path / str(workers), shard_samples=16, workers=workers)
    one, three = ([tar.read_bytes() for tar in sorted(tmp_path.glob(f"{n}/*"))] for n in (1, 3))
    assert len(one) == 3 and one == three


@pytest.mark.timeout(200)
def test_a_folder_that_changed_during_a_stop_is_noticed(tmp_path, small):
    """The run lies inside the folder, and what it writes there is no data."""
    settings = [*small, source(numbered(tmp_path, 6), lines="first"), "sample.prompts=[a]"]
    train(tmp_path / "run", *settings, "train.steps=1")
    assert list((tmp_path / "run/samples").glob("*.png"))
    write_files(tmp_path, {"0.txt": "another"})
    assert "6 samples -> other data, of 6 samples" in refused(
        tmp_path / "run", *settings, "train.steps=2"
    )
