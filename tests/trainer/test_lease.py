"""One job at a time has a run folder, also where the file system has no locks."""

import errno
import fcntl
import json
import multiprocessing
import shutil
import time

import pytest

from ds_train.errors import UserError
from ds_train.trainer import lease
from ds_train.trainer.lease import Lease

pytestmark = pytest.mark.timeout(60)


def hold(folder, machine):
    held = Lease(folder)
    held.text = json.dumps(json.loads(held.text) | machine)
    (folder / ".job").write_text(held.text)
    (folder / "held").touch()
    time.sleep(50)


@pytest.mark.parametrize("machine", [{}, {"machine": "another", "host": "south"}])
def test_a_live_job_keeps_its_folder_and_a_dead_one_does_not(tmp_path, monkeypatch, machine):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "lockf", no_locks)
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 1.5)
    folder = tmp_path / "run"
    first = multiprocessing.get_context("fork").Process(target=hold, args=(folder, machine))
    first.start()
    try:
        while not (folder / "held").exists():
            time.sleep(0.01)
        with pytest.raises(UserError, match=f"another job is training .*process {first.pid} on"):
            Lease(folder)
        Lease(shutil.copytree(folder, tmp_path / "copy")).check()
    finally:
        first.kill()
        first.join()
    Lease(folder).check()
