"""No command overwrites a file that it did not make, or leaves a hidden copy of its work."""

import gzip
import multiprocessing
import os
import signal
import time

import pytest

from ds_train.commands.shards.command import pack
from ds_train.errors import UserError
from ds_train.output import new_folder
from tests.commands.check.helpers import QUICK, checked
from tests.helpers import ROOT, image_bytes, sample, shards_of, write_files

pytestmark = pytest.mark.timeout(100)
RUN = ROOT / "tests/fixtures/v1/run"


def fill_for_ever(out):
    with new_folder(out) as scratch:
        (scratch / "half").touch()
        time.sleep(60)


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_command_leaves_no_hidden_copy(tmp_path, number, exists):
    out = tmp_path / "out"
    if exists:
        out.mkdir()
    first = multiprocessing.get_context("fork").Process(target=fill_for_ever, args=(out,))
    first.start()
    while not any(tmp_path.rglob("half")):
        time.sleep(0.01)
    with pytest.raises(UserError, match="another command is writing"), new_folder(out):
        pass
    os.kill(first.pid, number)
    first.join()
    left = [file.parent.name[:12] for file in tmp_path.rglob("half")]
    assert left == (["out.partial-"] if number == signal.SIGKILL else [])
    with new_folder(out) as scratch:
        (scratch / "whole").touch()
    assert sorted(tmp_path.rglob("*")) == [out, out / "whole"]


def test_an_empty_folder_is_filled_in_place_as_a_mount_point_must_be(tmp_path):
    source = write_files(tmp_path / "in", {"a.png": image_bytes(), "a.txt": "a"})
    (out := tmp_path / "disk").joinpath("lost+found").mkdir(parents=True)
    before = out.stat().st_ino, tmp_path.stat().st_mtime_ns
    pack(source, out)
    assert (out.stat().st_ino, tmp_path.stat().st_mtime_ns) == before
    assert sorted(path.name for path in out.iterdir()) == ["000000.tar", "lost+found"]


def test_a_users_files_are_left_alone(tmp_path):
    mine = {"check.html": "<html>", "prompts.jsonl": '{"prompt": "a"}', "grids/grid-0003.png": ""}
    mine |= {"shards/a.tar": "", "shards/a.tar.gz": gzip.compress(b"a", mtime=0)}
    write_files(tmp_path, mine)
    before = {name: (tmp_path / name).read_bytes() for name in mine}
    with pytest.raises(UserError, match="was not written by ds-train check"):
        checked(tmp_path, *QUICK)
    with pytest.raises(UserError, match="was not written by ds-train sample"):
        sample(RUN, ["a"], None, tmp_path, None, [])
    sample(RUN, list("abcd"), None, tmp_path / "grids", None, [])
    assert (tmp_path / "grids/grid-0004.png").exists()
    with pytest.raises(UserError, match="is its repacked copy"):
        shards_of(tmp_path / "shards")
    assert {name: (tmp_path / name).read_bytes() for name in mine} == before
