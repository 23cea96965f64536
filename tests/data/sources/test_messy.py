"""Data as people really have it trains as clean data does, is skipped by name, or is refused."""

import bz2
import gzip
import io
import re
import subprocess
import tarfile

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from ds_train.commands.shards.command import pack
from ds_train.commands.train.preflight import preflight
from ds_train.data.dataset import open_sources, visits_in_order
from ds_train.errors import UserError
from ds_train.families import load_recipe
from tests.helpers import build_family, image_bytes, read_lines, refusal, train, write_tar
from tests.text_helpers import first_epoch, source, write_jsonl

GRAY = np.tile(np.arange(0, 240, 10, dtype=np.uint8), (16, 1))


def stored(mode="L", format="PNG", turn=None, **options):
    picture = Image.fromarray(GRAY.astype(np.uint16) * 257 if mode == "I;16" else GRAY)
    picture = picture if mode == "I;16" else picture.convert(mode)
    (picture.transpose(turn) if turn else picture).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def messy_files():
    """Each is the clean image and its caption, under the name and in the form of some tool."""
    exif, history = Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x0112] = 6
    history.add_text("workflow", "node " * 1_000_000, zip=True)
    return {
        "turned.png": stored(turn=Image.Transpose.ROTATE_90, exif=exif),
        "print.tif": stored("CMYK", "TIFF"),
        "palette.png": stored("P"),
        "with space.png": stored("LA"),
        "v1.2.final.png": stored("RGBA"),
        "深い.png": stored("I;16"),
        "long history.png": stored(pnginfo=history),
        "web.webp": stored("RGB", "WEBP", lossless=True),
        "LOUD.PNG": stored(),
        "a/twin.png": stored(),
        "b/twin.png": stored(),
    }


def encoded(path, **keys):
    family = build_family(source(path, **keys), "captions.dropout=0")
    samples, skipped = first_epoch(family)
    batches = {key: family.collate([each]) for key, each in samples.items()}
    return {key: (b.buckets[0].tolist(), list(b.texts[0])) for key, b in batches.items()}, skipped


def test_messy_shards_and_folders_equal_clean_ones(tmp_path):
    (clean,) = encoded(write_tar(tmp_path / "clean.tar", {"a.png": stored(), "a.txt": "café"}))[
        0
    ].values()
    files = messy_files()
    files |= {name.rpartition(".")[0] + ".txt": "\ufeffcafé\r\n".encode() for name in files}
    files |= {"._turned.png": b"fork", "__MACOSX/a/._twin.png": b"fork", ".DS_Store": b"view"}
    shard = write_tar(tmp_path / "messy.tar", files)  # with each caption far from its image
    with tarfile.open(shard, "a") as tar:
        for ending in ("png", "txt"):
            link = tarfile.TarInfo(f"a/link.{ending}")
            link.type, link.linkname = tarfile.SYMTYPE, f"../turned.{ending}"
            tar.addfile(link)
    with tarfile.open(shard) as tar:
        tar.extractall(tmp_path / "folder", filter="data")
    assert not pack(tmp_path / "folder", tmp_path / "packed").skipped
    for path in (shard, tmp_path / "packed"):
        samples, skipped = encoded(path)
        assert not skipped and list(samples.values()) == [clean] * 12


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_captions_in_a_stated_encoding(tmp_path, encoding):
    files = {"a.png": stored(), "a.txt": "café"}
    (clean,) = encoded(write_tar(tmp_path / "clean.tar", files))[0].values()
    shard = write_tar(tmp_path / "a.tar", files := files | {"a.txt": "café".encode(encoding)})
    (folder := tmp_path / "folder").mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    pack(folder, tmp_path / "packed", encoding=encoding)
    (table := folder / "a.csv").write_text("image,caption\r\na.png,café\r\n", encoding=encoding)
    for samples, _ in (
        encoded(tmp_path / "packed"),
        *(encoded(p, encoding=encoding) for p in (shard, table)),
    ):
        assert list(samples.values()) == [clean]
    with pytest.raises(UserError, match="source's 'encoding'"):
        encoded(table)
    with pytest.raises(UserError, match="not a text encoding"):
        load_recipe("lumina/tiny", [source(shard, encoding="rot13")])


@pytest.mark.timeout(200)
def test_what_cannot_be_used_is_skipped_counted_and_named(tmp_path, small):
    good = {
        f"good{n}.{end}": data for n in range(7) for end, data in (("png", stored()), ("txt", "a"))
    }
    bad = {
        "cut": (image_bytes((200, 200), "JPEG")[:800], "a", "cannot be decoded"),
        "page": (b"<html>", "a", "not a readable image"),
        "bare": (stored(), None, "no caption"),
        "latin": (stored(), b"caf\xe9", "save that file again as UTF-8"),
        "huge": (image_bytes((400, 400))[:100], "a", "larger than data.max_pixels"),
    }
    files = {
        f"{key}.{end}": data
        for key, row in bad.items()
        for end, data in zip(("png", "txt"), row, strict=False)
        if data
    }
    settings = [*small, source(write_tar(tmp_path / "a.tar", good | files)), "data.max_pixels=1e5"]
    run = train(tmp_path / "run", *settings, "train.epochs=1", "data.max_skipped=0.5")
    reasons = {line["key"]: line["reason"] for line in read_lines(run.path / "skipped.jsonl")}
    assert reasons.keys() == bad.keys() and all(bad[key][2] in reasons[key] for key in bad)
    assert (run.metrics[-1]["samples"], run.metrics[-1]["skipped"]) == (7, 5)

    assert "3 of 12 samples" in refusal(tmp_path / "early", *settings, "data.max_skipped=0.2")
    late = ["data.max_skipped=0.3", "train={steps: 20, batch_size: 120}"]
    assert "250 of 600 samples" in refusal(tmp_path / "late", *settings, *late)
    assert len(read_lines(tmp_path / "late/skipped.jsonl")) == 250


@pytest.mark.timeout(200)
def test_samples_that_the_recipe_filters_out_do_not_stop_the_run(tmp_path):
    rows = [{"question": "a" * (1 + 200 * bool(n)), "answer": "b"} for n in range(10)]
    settings = [source(write_jsonl(tmp_path / "a.jsonl", rows)), "chat.max_tokens=64"]
    settings += ["train={steps: 2, batch_size: 500}", "data.workers=0", "sample.prompts=[]"]
    assert train(tmp_path / "run", *settings, recipe="llada2/tiny").metrics[-1]["skipped"] == 900


@pytest.mark.parametrize(
    ("length", "kept"), [(0, 0), (700, 0), (2048, 0), (2600, 0), (3100, 1), (5200, 2)]
)
def test_a_cut_shard_gives_its_whole_samples_where_that_is_allowed(tmp_path, length, kept):
    files = {f"{n}.{end}": f"{n}{end}" * 50 for n in range(4) for end in ("txt", "json")}
    write_tar(tmp_path / "0.tar", files)
    (tmp_path / "1.tar").write_bytes((tmp_path / "0.tar").read_bytes()[:length])
    sources = open_sources(load_recipe("lumina/tiny", [source(tmp_path, allow_damaged=True)]).data)
    samples = [visit.read().files for visit in visits_in_order(sources)]
    assert samples[4:] == samples[:kept]
    with pytest.raises(UserError, match=r"1\.tar is not a complete .* 'allow_damaged: true'"):
        open_sources(load_recipe("lumina/tiny", [source(tmp_path)]).data)


@pytest.mark.parametrize(
    ("name", "compress"), [("it's.tar.gz", gzip.compress), ("a.tar", bz2.compress)]
)
def test_a_compressed_shard_is_refused_with_a_command_that_repacks_it(tmp_path, name, compress):
    plain = write_tar(tmp_path / "plain", {"a.png": stored(), "a.txt": "a"}).read_bytes()
    (folder := tmp_path / "my shards").mkdir()
    (folder / name).write_bytes(compress(plain))
    with pytest.raises(UserError, match="is compressed") as refused:
        open_sources(preflight("lumina/tiny", [source(folder, allow_damaged=True)])[0].data)
    subprocess.run(["sh", "-c", re.search("run: (.*)", str(refused.value))[1]], check=True)
    assert sorted(path.read_bytes() for path in folder.glob("*.tar")) == [plain]
    assert (folder / f"{name}.bak").exists()
