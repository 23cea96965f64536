"""A small MODUS, and a few of the built-in scenes as a shard."""

import json

from ds_train.data.sources.builtin.scene_modalities import scene_files
from tests.families.unified.helpers import SMALL
from tests.helpers import build_family, write_tar

TARGETS = ("depth", "det", "seg", "objects", "mosaic", "caption", "rgb", "detect")


def write_scenes(path, count):
    files = {f"{n:03d}.{name}": data for n in range(count) for name, data in scene_files(n).items()}
    return write_tar(path, files)


def sources(path, *targets, **keys):
    listed = [{"path": str(path), "target": target, **keys} for target in targets]
    return f"data.sources={json.dumps(listed)}"


def small_modus(*overrides):
    return build_family(*SMALL, *overrides, recipe="modus/tiny")
