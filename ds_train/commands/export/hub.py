"""Uploads an export to the Hugging Face Hub."""

import re
from contextlib import suppress
from pathlib import Path, PurePosixPath

from huggingface_hub import HfApi, get_token

from ds_train.errors import UserError, first_line

_ADAPTER_FILE = re.compile(
    r"adapter_config\.json|(adapter_model|pytorch_lora_weights)\.(safetensors|bin)"
)
_WEIGHT_FILE = re.compile(
    r"(model|ema|(diffusion_)?pytorch_model|consolidated(_ema)?)([.-][\w.-]+)?"
    r"\.(safetensors|bin|pth)(\.index(\.\w+)?\.json)?"
)


def check_repository(repository: str, public: bool) -> None:
    """Before the work is done. A Hub that does not answer now is asked again before the push."""
    if get_token() is None:
        raise UserError("pushing needs a Hub token. Run 'hf auth login', or set HF_TOKEN.")
    is_private = True
    with suppress(Exception):  # the Hub's client raises those of several HTTP libraries
        is_private = bool(HfApi().model_info(repository, timeout=10).private)
    _check_visibility(repository, is_private, public)


def push(export: Path, repository: str, public: bool) -> str:
    """A repository that exists keeps its visibility. Returns a line to print."""
    api = HfApi()
    try:
        api.create_repo(repository, private=not public, exist_ok=True)
        found = api.model_info(repository)
        _check_visibility(repository, bool(found.private), public)
        stale = _stale(export, [each.rfilename for each in found.siblings or ()])
        if export.is_file():
            api.upload_file(repo_id=repository, path_or_fileobj=export, path_in_repo=export.name)
        else:
            api.upload_folder(repo_id=repository, folder_path=export, delete_patterns=stale or None)
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"cannot push to {repository}: {first_line(error)} The export in {export} is complete; "
            "upload it with 'hf upload'."
        ) from None
    line = f"Pushed to {repository}, which is {'private' if found.private else 'public'}."
    return f"{line} It no longer holds {', '.join(stale)}." if stale else line


def _check_visibility(repository: str, is_private: bool, public: bool) -> None:
    if not (is_private or public):
        raise UserError(
            f"{repository} exists, and is public. To publish these weights, add --public, or in a "
            "recipe export.public=true. Otherwise name another repository."
        )


def _stale(folder: Path, remote: list[str]) -> list[str]:
    """Earlier weights beside the new ones, which a loader might take instead, or add to them."""
    files = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    own = {PurePosixPath(file) for file in files}
    with_weights = {file.parent for file in own if _WEIGHT_FILE.fullmatch(file.name)}
    with_adapters = {file.parent for file in own if _ADAPTER_FILE.fullmatch(file.name)}
    return [
        str(file)
        for file in map(PurePosixPath, remote)
        if file not in own
        and (
            (_WEIGHT_FILE.fullmatch(file.name) and file.parent in with_weights)
            or (_ADAPTER_FILE.fullmatch(file.name) and file.parent in with_weights | with_adapters)
        )
    ]
