"""Uploads an export to the Hugging Face Hub."""

from pathlib import Path

from huggingface_hub import HfApi, get_token

from ds_train.errors import UserError, first_line


def check_login() -> None:
    if get_token() is None:
        raise UserError("pushing needs a Hub token. Run 'hf auth login', or set HF_TOKEN.")


def push(folder: Path, repository: str, public: bool) -> str:
    """A repository that exists keeps its visibility. Returns a line to print."""
    api = HfApi()
    try:
        api.create_repo(repository, private=not public, exist_ok=True)
        api.upload_folder(repo_id=repository, folder_path=folder)
    except Exception as error:  # the Hub's client raises those of several HTTP libraries
        raise UserError(
            f"cannot push to {repository}: {first_line(error)} The export in {folder} is whole; "
            "upload it with 'hf upload'."
        ) from None
    return f"Pushed to {repository}"
