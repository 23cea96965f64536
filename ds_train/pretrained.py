"""Loading other people's models by path or Hub name, with short errors."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ds_train.data.sources import may_be_on_hub
from ds_train.errors import UserError, first_line
from ds_train.files import read_text

_MODEL_FILES = (".json", ".safetensors", ".bin", ".model", ".txt")
_NUM_PROBES, _PROBE_BYTES = 256, 2**16


@contextmanager
def loading(key: str, location: str) -> Iterator[None]:
    """Reports a failure inside the block against the recipe's `key`."""
    try:
        yield
    except (OSError, ValueError) as error:
        if Path(location).is_absolute() and not Path(location).exists():
            raise UserError(f"{key}: {location} does not exist.") from None
        if "trust_remote_code" in str(error):
            hint = "It runs its own code; if you trust it, set trust_remote_code beside this key."
        else:
            hint = "Check the path or name. For a gated model, accept its terms and log in."
        raise UserError(f"{key}: cannot load {location}: {first_line(error)} {hint}") from None


def fetch(key: str, location: str, *patterns: str) -> Path:
    """A local model's folder, or one that holds the matching files of a model on the Hub."""
    from huggingface_hub import snapshot_download

    if (path := Path(location)).exists():
        return path if path.is_dir() else path.parent
    with loading(key, location):
        return Path(snapshot_download(location, allow_patterns=list(patterns)))


def fetch_file(key: str, location: str) -> Path:
    """A local file, or `owner/model/file` on the Hub."""
    model, _, name = location.rpartition("/")
    if not Path(location).exists() and may_be_on_hub(model):
        location = str(fetch(key, model, name) / name)
    if not Path(location).is_file():
        raise UserError(f"{key}: {location} does not exist.")
    return Path(location)


def fingerprint(location: str) -> str:
    """A Hub name itself. A local model is known by samples of its files, wherever it is moved."""
    if not (path := Path(location)).exists():
        return location
    files = [path] if path.is_file() else sorted(path.glob("[!.]*"))
    digest = hashlib.sha256()
    for file in (file for file in files if file.suffix in _MODEL_FILES):
        with file.open("rb") as stream:
            size = file.stat().st_size
            for start in range(0, size, max(size // _NUM_PROBES, _PROBE_BYTES)):
                stream.seek(start)
                digest.update(stream.read(_PROBE_BYTES))
    return f"files with the hash {digest.hexdigest()[:12]}"


def read_config(key: str, location: str, name: str = "config.json") -> dict[str, Any]:
    from huggingface_hub import hf_hub_download

    if not Path(location).exists():
        with loading(key, location):
            return read_json(Path(hf_hub_download(location, name)))
    if not (path := fetch(key, location) / name).is_file():
        raise UserError(f"{key}: {location} has no {name}.")
    return read_json(path)


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: invalid JSON: {error.msg}.") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return values
