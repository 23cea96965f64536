import json
import os

import pytest
import webdataset

from ds_train.commands.shards.command import Lines, pack
from ds_train.data.index import index_job
from ds_train.data.records.captions import DEFAULT_FIELDS, find_captions
from ds_train.data.sources.tar import TarReader
from ds_train.errors import UserError
from tests.helpers import image_bytes, read_lines, write_files

PNG = image_bytes()


def read_with_webdataset(folder):
    shards = [str(path) for path in sorted(folder.glob("*.tar"))]
    samples = webdataset.WebDataset(shards, shardshuffle=False).decode("pil")
    return {sample["json"]["source"]: sample for sample in samples}


def test_a_folder_becomes_shards_that_webdataset_reads(tmp_path):
    source = write_files(
        tmp_path / "in",
        {
            "a/x.png": PNG,
            "a/x.txt": "\ufeffone\r\n",
            "a/._x.png": "resource fork",
            "b/x.JPG": image_bytes(format="JPEG"),
            "b/x.TXT": "two",
            "my 猫.v2.png": PNG,
            "my 猫.v2.png.txt": "three",
            "c.png": PNG,
            "c.json": '{"captions": ["four", "five"], "licence": "kept"}',
            "bare.png": PNG,
            "broken.png": "not a picture",
            "broken.txt": "six",
            "phone.cr2": "another format",
            "phone.txt": "seven",
        },
    )
    (source / "a/loop").symlink_to(source)
    report = pack(source, tmp_path / "out", shard_samples=3)

    samples = read_with_webdataset(tmp_path / "out")
    assert {name: sample["txt"] for name, sample in samples.items()} == {
        "a/x.png": "one",
        "b/x.JPG": "two",
        "my 猫.v2.png": "three",
        "c.png": "four",
    }
    assert samples["c.png"]["json"] == {
        "source": "c.png",
        "captions": ["four", "five"],
        "licence": "kept",
    }
    assert samples["b/x.JPG"]["jpg"].size == (8, 8)
    assert (report.num_packed, report.num_shards) == (4, 2)
    skipped = read_lines(tmp_path / "out/skipped.jsonl")
    assert [skip["name"] for skip in skipped] == ["bare.png", "broken.png", "phone.txt"]
    assert all(
        index_job(TarReader(shard)).file.exists() for shard in (tmp_path / "out").glob("*.tar")
    )


def test_long_and_undecodable_names(tmp_path):
    stems = ["猫" * 70, os.fsdecode(b"caf\xe9")]
    files = {stem + end: body for stem in stems for end, body in [(".png", PNG), (".txt", "a")]}
    pack(write_files(tmp_path / "in", files), tmp_path / "out")
    assert set(read_with_webdataset(tmp_path / "out")) == {f"{stem}.png" for stem in stems}


@pytest.mark.parametrize(
    ("lines", "captions"),
    [(Lines.WHOLE, ["a\n\nb"]), (Lines.FIRST, ["a"]), (Lines.EACH, ["a", "b"])],
)
def test_lines_of_a_caption_file(tmp_path, lines, captions):
    source = write_files(tmp_path / "in", {"x.png": PNG, "x.txt": "a\r\n\r\nb\r\n"})
    report = pack(source, tmp_path / "out", lines=lines)
    assert read_with_webdataset(tmp_path / "out")["x.png"]["json"]["captions"] == captions
    assert report.num_multiline == (lines is Lines.WHOLE)


@pytest.mark.parametrize("name", ["list.json", "list.jsonl"])
def test_a_list_in_every_published_form(tmp_path, name):
    records = [
        {"image_path": "0.png", "super_high_quality_caption": "a"},
        {"path": "1.png", "prompt": "b"},
        {"image_path": "sub\\2.png", "prompt": "c\u2028d"},
        {"file_name": "gone.png", "text": "e"},
        {"caption": "no image"},
    ]
    rows = [json.dumps(record, ensure_ascii=False) for record in records]
    text = "\r\n\r\n".join(rows) if name.endswith("l") else json.dumps(records, indent=1)
    write_files(tmp_path, {name: "\ufeff" + text})
    root = write_files(tmp_path / "pictures", dict.fromkeys(["0.png", "1.png", "sub/2.png"], PNG))
    report = pack(tmp_path / name, tmp_path / "out", root=root)
    samples = read_with_webdataset(tmp_path / "out")
    assert sorted(sample["txt"] for sample in samples.values()) == ["a", "b", "c\u2028d"]
    assert samples["0.png"]["json"]["super_high_quality_caption"] == "a"
    assert len(report.skipped) == 2


def test_a_named_caption_key(tmp_path):
    record = {"image": "x.png", "caption": "short", "long": "detailed", "alt": None}
    record["super_high_quality_caption"] = "not chosen"
    write_files(tmp_path, {"x.png": PNG, "list.jsonl": json.dumps(record)})
    assert pack(tmp_path / "list.jsonl", tmp_path / "blank", caption_key="alt").num_blank == 1
    assert pack(tmp_path / "list.jsonl", tmp_path / "out", caption_key="long").num_blank == 0
    packed = {"json": json.dumps(read_with_webdataset(tmp_path / "out")["x.png"]["json"]).encode()}
    assert find_captions(packed, DEFAULT_FIELDS)[1] == ["detailed"]


@pytest.mark.parametrize(
    ("source", "out", "message"),
    [
        ("bad.jsonl", "out", r"bad\.jsonl, line 1: .* not valid JSON"),
        ("missing", "out", "does not exist"),
        ("bare", "out", "x.png: no caption"),
        ("good", "bare", "not an empty folder"),
    ],
)
def test_a_refusal_leaves_nothing_behind(tmp_path, source, out, message):
    files = {"bad.jsonl": "{,", "bare/x.png": PNG, "good/x.png": PNG, "good/x.txt": "a"}
    before = sorted(write_files(tmp_path, files).rglob("*"))
    with pytest.raises(UserError, match=message):
        pack(tmp_path / source, tmp_path / out)
    assert sorted(tmp_path.rglob("*")) == before
