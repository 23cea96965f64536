"""Loading other people's models by path or Hub name, with short errors."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from ds_train.errors import UserError, first_line
from ds_train.files import read_text
from ds_train.recipe.names import HubName, split_revision

_MODEL_FILES = (".json", ".safetensors", ".bin", ".model", ".txt")
_NUM_PROBES, _PROBE_BYTES = 256, 2**16
_HEADERS_ONLY = ContextVar("headers_only", default=False)


class NeedsDownload(UserError):
    """Inside `headers_only`, for what cannot be known without a model's weights."""


@contextmanager
def headers_only() -> Iterator[None]:
    """Inside it no weights are downloaded, and those on the Hub open as names and shapes alone."""
    token = _HEADERS_ONLY.set(True)
    try:
        yield
    finally:
        _HEADERS_ONLY.reset(token)


def may_download_weights() -> bool:
    return not _HEADERS_ONLY.get()


@contextmanager
def loading(key: str, location: str) -> Iterator[None]:
    """Reports a failure inside the block against the recipe's `key`."""
    try:
        yield
    except (OSError, ValueError) as error:
        if Path(location).is_absolute() and not Path(location).exists():
            raise UserError(f"{key}: {location} does not exist.") from None
        raise UserError(
            f"{key}: cannot load {location}: {first_line(error)} Check the path or name. For a "
            "gated model, accept its terms and log in."
        ) from None


def from_pretrained(loader: Any, key: str, location: str, **options: Any) -> Any:
    """With a class of transformers or diffusers."""
    name, revision = split_revision(location)
    with loading(key, location):
        return loader.from_pretrained(name, **revision, **options)


def has_remote_code(key: str, location: str, *subfolders: str) -> bool:
    """Whether the config of a model, or of its tokenizer, names code of its own."""
    names = [Path(each, "*config.json").as_posix() for each in subfolders]
    configs = (read_config(key, location, name) for name in find_files(key, location, *names))
    return any("auto_map" in config for config in configs)


def fetch(key: str, location: str, *patterns: str, **options: Any) -> Path:
    """A local model's folder, or one that holds the matching files of a model on the Hub."""
    from huggingface_hub import snapshot_download

    if (path := Path(location)).exists():
        return path if path.is_dir() else path.parent
    name, revision = split_revision(location)
    options |= revision
    with loading(key, location):
        return Path(snapshot_download(name, allow_patterns=list(patterns), **options))


def fetch_file(key: str, location: str) -> Path:
    """A local file, or `owner/model/file` on the Hub."""
    if (name := HubName.of(location)) and name.file and not Path(name.repository).exists():
        location = str(fetch(key, str(name._replace(file=None)), name.file) / name.file)
    if not Path(location).is_file():
        raise UserError(f"{key}: {location} does not exist.")
    return Path(location)


def find_files(key: str, location: str, *patterns: str) -> list[str]:
    """The names of a model's files that match, in the order of the patterns."""
    if not Path(location).exists() and (listed := _listing(key, location)) is not None:
        return [
            name
            for pattern in patterns
            for name in listed
            if fnmatchcase(name, pattern) and name.count("/") == pattern.count("/")
        ]
    if may_download_weights() or Path(location).exists():
        folder = fetch(key, location, *patterns)
    else:
        try:
            folder = fetch(key, location, *patterns, local_files_only=True)
        except UserError:
            raise NeedsDownload(f"{key}: the Hub does not list the files of {location}.") from None
    found = (file for pattern in patterns for file in sorted(folder.glob(pattern)))
    return [file.relative_to(folder).as_posix() for file in found if file.is_file()]


def _listing(key: str, location: str) -> list[str] | None:
    """None where the Hub does not answer. Its cache may still hold the files."""
    from huggingface_hub import errors

    try:
        return _files_on_hub(location)
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        fetch(key, location, "config.json")  # which words the error, unless the cache has it
    except Exception:  # the Hub's errors share no base class
        pass
    return None


@cache
def _files_on_hub(location: str) -> list[str]:
    from huggingface_hub import HfApi

    name, revision = split_revision(location)
    return sorted(HfApi().list_repo_files(name, revision=revision.get("revision")))


def fingerprint(location: str) -> str:
    """A Hub name itself. A local model is known by samples of its files, wherever it is moved."""
    if not (path := Path(location)).exists():
        return location
    files = [path] if path.is_file() else sorted(path.glob("[!.]*"))
    return _sampled_hash([file for file in files if file.suffix in _MODEL_FILES])


def identity(location: str, subfolder: str = "") -> str:
    """Like a fingerprint, but of a model's config and weights alone."""
    if name := HubName.of(location):
        return f"{name}/{subfolder}".removesuffix("/")
    if (path := Path(location)).is_file():
        return _sampled_hash([path])
    if not path.exists():
        raise FileNotFoundError(location)
    folder = path / subfolder
    weights = sorted(folder.glob("[!.]*.safetensors")) or sorted(folder.glob("[!.]*.bin"))
    return _sampled_hash([*folder.glob("config.json"), *weights])


def replaced_models(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The keys whose identities differ. A downloaded Hub name is also known by its files."""
    others = (key for key in then if key in now and then[key] != now[key])
    return [key for key in others if _by_its_files(then[key]) != _by_its_files(now[key])]


def _by_its_files(known_as: str) -> str:
    if (name := HubName.of(known_as)) is None:
        return known_as
    try:
        folder = fetch("", str(name._replace(file=None)), "config.json", local_files_only=True)
        return identity(str(folder / (name.file or "")))
    except (UserError, FileNotFoundError):
        return known_as


def _sampled_hash(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            size = file.stat().st_size
            for start in range(0, size, max(size // _NUM_PROBES, _PROBE_BYTES)):
                stream.seek(start)
                digest.update(stream.read(_PROBE_BYTES))
    return f"files with the hash {digest.hexdigest()[:12]}"


def read_config(key: str, location: str, name: str = "config.json") -> dict[str, Any]:
    from huggingface_hub import hf_hub_download

    if not Path(location).exists():
        repository, revision = split_revision(location)
        with loading(key, location):
            file = hf_hub_download(repository, name, revision=revision.get("revision"))
        return read_json(Path(file))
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
