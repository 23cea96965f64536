import gzip
import io
import json
import os
import tarfile

import pytest

from ds_train.data.source_kinds import locate
from ds_train.errors import UserError
from ds_train.recipe.data_schema import TrainingSource
from tests.helpers import (
    build_family,
    build_planner,
    image_bytes,
    shards_of,
    visits_of,
    write_image_shards,
    write_tar,
)


def samples_of(shard, **keys):
    usable = (visit for visit in visits_of(shard, **keys) if not visit.problem)
    return [(visit.key, dict(visit.read().files)) for visit in usable]


def paths_of(path):
    return locate(TrainingSource(path=str(path))).paths


def test_members_are_grouped_into_samples(tmp_path):
    png = image_bytes()
    files = [
        ("./a/x.PNG", png),
        ("b/x.png", png),
        ("a/._x.png", b"resource fork"),
        ("__meta__/notes.txt", "ignored"),
        ("README", "ignored"),
        ("./a/x.txt", "apart"),
        ("b/x.mask.png", png),
        ("v1.0/猫 2.1.png", png),
        ("v1.0/猫 2.1.txt", "one"),
        ("v1.0/猫 2.2.png", png),
        ("v1.0/猫 2.2.txt", "two"),
    ]
    assert samples_of(write_tar(tmp_path / "0.tar", files)) == [
        ("a/x", {"png": png, "txt": b"apart"}),
        ("b/x", {"png": png, "mask.png": png}),
        ("v1.0/猫 2.1", {"png": png, "txt": b"one"}),
        ("v1.0/猫 2.2", {"png": png, "txt": b"two"}),
    ]


def test_links_inside_a_shard_are_followed(tmp_path):
    shard = write_tar(tmp_path / "0.tar", {"d/a.txt": "shared"})
    with tarfile.open(shard, "a") as tar:
        for name, kind, target in [
            ("b", tarfile.LNKTYPE, "d/a.txt"),
            ("c", tarfile.SYMTYPE, "a.txt"),
        ]:
            link = tarfile.TarInfo(f"d/{name}.txt")
            link.type, link.linkname = kind, target
            tar.addfile(link, io.BytesIO())
    assert [files for _, files in samples_of(shard)] == [{"txt": b"shared"}] * 3


def test_the_index_is_cached_until_the_shard_changes(tmp_path):
    shard = write_tar(tmp_path / "0.tar", {"a.txt": "one"})
    content, (first,) = shard.read_bytes(), shards_of(shard)
    written = (file := first.index.file).stat().st_mtime_ns
    assert shards_of(shard)[0].summary == first.summary and file.stat().st_mtime_ns == written
    assert shard.read_bytes() == content and list(tmp_path.iterdir()) == [shard]

    file.write_bytes(file.read_bytes()[:100])
    assert shards_of(shard)[0].summary == first.summary
    write_tar(shard, {"a.txt": "longer"})
    os.utime(shard, ns=(1, 1))
    assert samples_of(shard) == [("a", {"txt": b"longer"})]


def test_parallel_indexing_keeps_the_order(tmp_path):
    shards = shards_of(write_image_shards(tmp_path, [1, 2, 3, 4]), processes=2)
    assert [shard.num_samples for shard in shards] == [1, 2, 3, 4]


@pytest.mark.parametrize("damage", [0, 300, 700, 1024, 1700, "gzip"])
def test_a_cut_or_compressed_shard_is_refused(tmp_path, damage):
    shard = write_tar(tmp_path / "0.tar", {"a.txt": "x" * 400, "b.txt": "x" * 400})
    whole = shard.read_bytes()
    shard.write_bytes(gzip.compress(whole) if damage == "gzip" else whole[:damage])
    with pytest.raises(UserError, match=r"0\.tar is (not a complete tar|compressed)"):
        shards_of(shard)


def test_an_empty_shard_is_refused(tmp_path):
    with pytest.raises(UserError, match="holds no samples"):
        shards_of(write_tar(tmp_path / "0.tar", {}))


def test_folders_globs_and_braces_find_the_same_shards(tmp_path):
    folder = write_image_shards(tmp_path / "set", [1, 1, 1])
    (folder / "._000.tar").write_text("resource fork")
    expected = sorted(folder.glob("0*.tar"))
    for path in ("", "set/", "set/*.tar", "s?t", "set/{000..002}.tar", "set/{000,00*}.tar"):
        assert paths_of(f"{tmp_path}/{path}") == expected
    odd = folder.rename(tmp_path / "set [1] {a,b}")
    assert len(paths_of(odd)) == 3


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("{000..002}.tar", "nothing matches .*002.tar"),
        ("*.zip", "nothing matches"),
        ("{000.tar", "unbalanced braces"),
        ("pictures", "not a folder of images"),
        ("packed", "is compressed"),
        ("{0..99999999999}.tar", "more than 1,000,000 names"),
        ("{a,b}" * 30, "more than 1,000,000 names"),
    ],
)
def test_a_source_without_its_shards_is_refused(tmp_path, path, message):
    write_image_shards(tmp_path, [1, 1])
    (tmp_path / "pictures").mkdir()
    write_tar(tmp_path / "packed/0.tar.gz", {})
    with pytest.raises(UserError, match=message):
        paths_of(f"{tmp_path}/{path}")


def test_img2dataset_layout(tmp_path):
    record = {"url": "unused", "caption": "a boat", "key": "000000000", "status": "success"}
    files = {"000000000.jpg": image_bytes((60, 36), "JPEG"), "000000000.json": json.dumps(record)}
    write_tar(tmp_path / "00000.tar", files | {"000000000.txt": "a boat"})
    (tmp_path / "00000.parquet").write_text("metadata")
    (tmp_path / "00000_stats.json").write_text("{}")
    family = build_family(f"data.sources=[{{path: {tmp_path}}}]", "captions.dropout=0")
    planner = build_planner(family)
    example = family.encode(next(planner.steps(planner.start)).visits[0].read())
    assert example.text == family.encoders.text.tokenize("a boat")
    assert example.image.shape[1] > example.image.shape[0]
