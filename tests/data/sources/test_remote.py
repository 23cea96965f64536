"""Shards at URLs give the run that they give on a disk."""

import io
import os
import shutil

import fsspec
import numpy as np
import pytest
from PIL import Image

from ds_train.commands.train.preflight import preflight
from ds_train.data.dataset import open_sources, visits_in_order
from ds_train.data.sources import remote
from ds_train.errors import UserError
from ds_train.families import load_recipe
from tests.helpers import train, write_tar
from tests.servers import serving
from tests.text_helpers import source


def read_all(path):
    sources = open_sources(load_recipe("lumina/tiny", [source(path)]).data)
    visits = visits_in_order(sources)
    return sources[0].fingerprint, [(v.key, v.members, v.read().files) for v in visits]


@pytest.mark.timeout(200)
def test_two_ranks_each_fetch_their_share_from_a_server_that_fails(tmp_path, shards, small):
    settings = [*small, "train={epochs: 1, batch_size: 10}", "data.workers=1"]
    local = train(tmp_path / "local", *settings, ranks=2)
    with serving(shards, failures=0.2) as server:
        _, samples = read_all(url := f"{server.url}/{{000..002}}.tar")
        server.bytes_sent, secret = 0, url.replace("//", "//me:hidden@") + "?sig=hidden"
        run = train(tmp_path / "run", *settings, source(secret), ranks=2)
    assert "hidden" not in run.output + (run.path / "metrics.jsonl").read_text()
    assert list(run.curve()) == list(local.curve()) and server.num_failed > 10
    content = sum(len(data) for *_, files in samples for data in files.values())
    assert content < server.bytes_sent < 1.5 * content  # with tar's padding, and the retries


def test_indexing_reads_only_the_ends_of_large_images(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(600, 600, 3), dtype=np.uint8)
    Image.fromarray(noise).save(photo := io.BytesIO(), "JPEG", quality=95)
    files = {f"{n}.jpg": photo.getvalue() for n in range(10)}
    shard = write_tar(tmp_path / "a.tar", files)
    with serving(tmp_path) as server:
        open_sources(load_recipe("lumina/tiny", [source(f"{server.url}/a.tar")]).data)
    assert server.bytes_sent < 0.1 * shard.stat().st_size


def test_a_server_without_ranges_goes_through_a_bounded_cache(tmp_path, shards, monkeypatch):
    monkeypatch.setenv("DS_TRAIN_CACHE", str(tmp_path))
    monkeypatch.setenv("DS_TRAIN_DOWNLOADS_GB", "1e-6")
    with serving(shards, failures=0.3, has_ranges=False) as server:
        assert read_all(f"{server.url}/{{000..002}}.tar") == read_all(shards)
    assert len(list(tmp_path.glob("downloads-v2/*.data"))) == 1


@pytest.mark.parametrize(
    "pattern", ["memory://set", "memory://set/*.tar", "memory://set/00{0..2}.tar"]
)
def test_fsspec_folders_and_patterns(shards, pattern):
    fsspec.filesystem("memory").put(f"{shards}/", "/set/", recursive=True)
    assert read_all(pattern) == read_all(shards)


def test_a_chained_url_keeps_its_chain(tmp_path, shards):
    archive = shutil.make_archive(tmp_path / "set", "zip", shards)
    assert read_all(f"zip://*.tar::{archive}") == read_all(shards)


def test_shards_of_one_size_that_differ_in_their_query_alone(tmp_path):
    for name in "ab":
        write_tar(tmp_path / f"{name}.tar", {f"{name}.txt": name})
    with serving(tmp_path) as server:
        assert read_all(f"{server.url}/get?name={{a,b}}.tar") == read_all(tmp_path)


def test_what_cannot_be_fetched_is_named_without_its_secret(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "PAUSES", (0, 0))
    shard = write_tar(tmp_path / "a.tar", {"a.txt": np.zeros(9).tobytes()})
    with serving(tmp_path) as server:
        with pytest.raises(UserError, match=r"/b\.tar does not exist"):
            read_all(f"{server.url}/b.tar?token=secret")
        read_all(f"{server.url}/a.tar")
        os.truncate(shard, 600)
        with pytest.raises(UserError, match="has changed during the run"):
            read_all(f"{server.url}/a.tar")
    with serving(tmp_path, failures=1) as server, pytest.raises(UserError) as refused:
        read_all(f"{server.url}/a.tar?token=secret")
    assert "after 2 retries" in str(refused.value) and "secret" not in str(refused.value)
    for url, message in [
        ("memory://none/*.tar", "no file matches"),
        ("what://a.tar", "what"),
    ]:
        with pytest.raises(UserError, match=message):
            read_all(url)


@pytest.mark.parametrize("value", ["10GB", "-1", "nan"])
def test_a_bad_limit_on_downloads_is_refused_before_any_request(monkeypatch, value):
    monkeypatch.setenv("DS_TRAIN_DOWNLOADS_GB", value)
    with pytest.raises(UserError, match=f"a number of gigabytes, not '{value}'"):
        preflight("lumina/tiny", [source("http://127.0.0.1:1/a.tar")])
