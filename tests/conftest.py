import contextlib
import gc
import logging
import os
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
REFERENCE_DIR = ROOT / "tests/reference"

# No test sees the user's caches. The libraries read these variables as they are imported.
_CACHES = tempfile.TemporaryDirectory()
for name in ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "DS_TRAIN_CACHE", "XDG_CACHE_HOME"):
    os.environ[name] = str(Path(_CACHES.name, name.lower()))
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(Path(_CACHES.name, "compiler")))
# For the processes that tests start, as they do not run in the checkout.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


def pytest_addoption(parser):
    parser.addoption(
        "--reference-dir",
        type=lambda folder: Path(folder).absolute(),
        default=REFERENCE_DIR,
        help="a folder with a folder of reference cases for each family",
    )


def pytest_configure():
    """Ranks outnumber the cores, so a thread that spins holds up the one that it waits for."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # Or gloo's poller, on waking, preempts the holder of the lock that it then spins on.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_sessionstart():
    from ds_train.terminal import log_to_terminal

    log_to_terminal()  # as every command does


def pytest_collection_finish():
    gc.freeze()  # so that later collections skip the imported libraries


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def outside_the_checkout(tmp_path_factory):
    """Relative paths, such as a recipe's default `runs/`, must not find a user's files."""
    with contextlib.chdir(tmp_path_factory.mktemp("working-folder")):
        yield


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    """Fifty captioned images of many shapes, in three shards."""
    from tests.helpers import write_image_shards

    return write_image_shards(tmp_path_factory.mktemp("shards"), [20, 17, 13])


@pytest.fixture(scope="session")
def small(shards):
    """Overrides that make lumina/tiny quick, with every kind of draw and two resolutions."""
    return [
        f"data.sources=[{{path: {shards}}}]",
        "data.workers=0",
        "data.resolutions=[{size: 16, buckets: [16, 24x16, 16x24]}, {size: 32, share: 0.5}]",
        "model={width: 24, layers: 2, heads: 2, kv_heads: 1, rope_dims: [4, 4, 4]}",
        "captions.dropout=0.2",
        "flow.pooled_weight=0.25",
        "train={steps: 20, batch_size: 5, precision: fp32}",
        "optimizer={lr: 3e-3, weight_decay: 0.05, clip: 0.5, part_lr: {text: 1e-3}}",
        "schedule={warmup_steps: 3, start: 0.2}",
        "ema.decay=0.8",
        "log.every=1",
        "checkpoint.every=0",
        "sample={prompts: [], steps: 2}",
    ]


@pytest.fixture
def logged():
    """The messages that ds_train logs during the test."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("ds_train").addHandler(handler)
    yield messages
    logging.getLogger("ds_train").removeHandler(handler)


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    """An empty Hub on the loopback, and an empty cache for its files."""
    from tests.hub import serving_hub

    with serving_hub(monkeypatch, tmp_path_factory.mktemp("hub-cache")) as served:
        yield served


@pytest.fixture(scope="session")
def baseline(tmp_path_factory, small):
    """Twenty unbroken steps on one rank, in one micro-batch each."""
    from tests.helpers import train

    return train(tmp_path_factory.mktemp("baseline"), *small)
