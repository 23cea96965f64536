"""An index, a cache, a resumed run and a running one all notice that the data has changed."""

import pytest

from ds_train.commands.cache.command import cache
from ds_train.data.dataset import open_sources, visits_in_order
from ds_train.errors import SkipSample, UserError
from ds_train.families import load_recipe
from tests.commands.check.helpers import refused
from tests.helpers import image_bytes, train, visits_of, write_files, write_tar
from tests.text_helpers import source

# Of the same size in bytes.
RED, BLUE = (image_bytes((32, 32), "BMP", color) for color in ("red", "blue"))
TABLE = "image,title,blurb\na.bmp,a cat,a dog\n"


def write_data(folder):
    files = {"a.bmp": RED, "a.txt": "a cat"}
    write_tar(folder / "0.tar", files)
    write_files(folder / "images", files)
    return write_files(folder, {"shop.csv": TABLE, "a.bmp": RED, "other/a.bmp": BLUE})


def table(folder, caption="title", **keys):
    return source(folder / "shop.csv", columns={"caption": caption}, **keys)


def changed(folder, change):
    """Yields the source before the change, and after it."""
    kind, what = change.split(": ")
    files = {
        "a.bmp": BLUE if what == "image" else RED,
        "a.txt": "a cat" if what == "image" else "a dog",
    }
    path = write_data(folder) / {"shard": "0.tar", "folder": "images", "table": ""}[kind]
    yield table(folder) if kind == "table" else source(path)
    if kind != "table":
        (write_tar if kind == "shard" else write_files)(path, files)
        yield source(path)
    elif what in ("root", "columns"):
        yield (
            table(folder, root=str(folder / "other")) if what == "root" else table(folder, "blurb")
        )
    else:
        write_files(folder, files | {"shop.csv": TABLE.replace("a cat", files["a.txt"])})
        yield table(folder)


CHANGES = [f"{kind}: {what}" for kind in ("shard", "folder", "table") for what in ("image", "text")]
CHANGES += ["table: root", "table: columns"]


def opened(override):
    (found,) = open_sources(load_recipe("lumina/tiny", [override]).data)
    return found


@pytest.mark.parametrize("change", CHANGES)
def test_the_index_gives_the_new_data(tmp_path, change):
    contents = []
    for override in changed(tmp_path, change):
        (visit,) = visits_in_order([found := opened(override)])
        contents.append(found.content)
    files = dict(visit.read().files)
    is_image = change.endswith(("image", "root"))
    assert (BLUE if is_image else RED) in files.values() and contents[0] != contents[1]
    assert is_image or b"a dog" in files.get("txt", b"") or b'"caption": "a dog"' in files["json"]


@pytest.mark.parametrize("change", CHANGES)
def test_a_cache_of_the_old_data_is_refused(tmp_path, change):
    overrides = changed(tmp_path / "data", change)
    cache(load_recipe("lumina/tiny", [next(overrides), "data.workers=0"]), tmp_path / "out")
    with pytest.raises(UserError, match="holds a cache with other"):
        cache(load_recipe("lumina/tiny", [next(overrides), "data.workers=0"]), tmp_path / "out")


@pytest.mark.timeout(200)
@pytest.mark.parametrize("change", ["shard: text", "folder: image", "table: columns"])
def test_a_run_does_not_resume_on_it_unasked(tmp_path, small, change):
    overrides = changed(tmp_path / "data", change)
    train(run := tmp_path / "run", *small, next(overrides), "train.steps=1")
    assert "data.on_change" in refused(run, *small, next(overrides), "train.steps=2")


def test_saving_the_same_data_again_or_moving_it_changes_nothing(tmp_path):
    def marks(folder):
        overrides = (table(write_data(folder)), source(folder / "0.tar"), source(folder / "images"))
        return [(found.fingerprint, found.content) for found in map(opened, overrides)]

    assert marks(tmp_path / "a") == marks(tmp_path / "a") == marks(tmp_path / "b")


def test_a_replaced_image_is_planned_at_its_new_size(tmp_path):
    def size():
        (visit,) = visits_of(tmp_path / "shop.csv")
        return visit.members["png"].width, visit.members["png"].height

    write_data(tmp_path)
    assert size() == (32, 32)
    write_files(tmp_path, {"a.bmp": image_bytes((200, 50), "BMP")})
    assert size() == (200, 50)


@pytest.mark.parametrize("caption", ["a dog", "a dog on a sofa"])
def test_a_shard_that_is_rewritten_under_a_run_ends_it(tmp_path, caption):
    (visit,) = visits_of(write_data(tmp_path) / "0.tar")
    write_tar(tmp_path / "0.tar", {"a.bmp": RED, "a.txt": caption})
    with pytest.raises(UserError, match=r"0\.tar has changed during the run"):
        visit.read()


@pytest.mark.parametrize("path", ["shop.csv", "images"])
def test_an_image_that_is_replaced_under_a_run_is_skipped(tmp_path, path):
    (visit,) = visits_of(write_data(tmp_path) / path)
    write_files(tmp_path, {"a.bmp": BLUE, "images/a.bmp": BLUE})
    with pytest.raises(SkipSample, match=r"a\.bmp has changed during the run"):
        visit.read()
