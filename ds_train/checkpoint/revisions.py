"""Pins each Hub name in a recipe to a commit, so that no later push can change a run."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from ds_train.checkpoint.adapters.files import holds_adapters
from ds_train.checkpoint.format import Checkpoint
from ds_train.errors import UserError
from ds_train.recipe.names import HubName
from ds_train.recipe.schema import Recipe
from ds_train.recipe.validation import HubSection, Section

Revisions = Mapping[str, str | None]
"""The commit that each name stands for, or None where the Hub gave none. As in the Hub's URLs, a
dataset's name follows `datasets/`."""


class Resolved(NamedTuple):
    recipe: Recipe
    revisions: dict[str, str | None]


def resolve(
    recipe: Recipe, resumed: Checkpoint | None = None, known: Revisions | None = None
) -> Resolved:
    """Completes the recipe, and pins its names. The Hub is asked only about those that neither the
    `resumed` checkpoint nor `known` has."""
    revisions = {**(_revisions_of(resumed, recipe) if resumed else {}), **(known or {})}

    def pin(key: str, name: HubName, repo_type: str) -> HubName:
        is_unused = resumed and key.startswith("init_")
        if (entry := _entry(name, repo_type)) not in revisions and not is_unused:
            revisions[entry] = commit_of(name, repo_type)
        return name._replace(revision=revisions.get(entry) or name.revision)

    recipe = _with_names(recipe, pin)  # first, as what completes it may lie in model.init_from
    location = recipe.model.init_from
    if location and not resumed and holds_adapters(location):
        raise UserError(
            f"model.init_from: {location} is an adapter, and no whole model. Name it in "
            "lora.init_from, and the model that it was trained on in model.init_from."
        )
    run = resumed or (Checkpoint.find(Path(location)) if location else None)
    recipe = recipe.completed(run.manifest.recipe if run else None)
    if not resumed:
        recipe = _with_names(recipe, pin)
    moving = {name: sha for name, sha in revisions.items() if not name.endswith(f"@{sha}")}
    return Resolved(recipe, moving)


def commit_of(name: HubName, repo_type: str = "model") -> str | None:
    """From the Hub, or else from its cache. With None, loading reports what is wrong."""
    from huggingface_hub import errors, resolve_revision

    try:
        return resolve_revision(
            name.repository, repo_type=repo_type, revision=name.revision
        ).resolved
    except errors.RevisionNotFoundError:
        raise UserError(
            f"{name.repository} has no revision '{name.revision}'. Name a branch, tag or commit."
        ) from None
    except Exception:  # the Hub's errors share no base class
        return None


def _revisions_of(checkpoint: Checkpoint, recipe: Recipe) -> Revisions:
    """A name that the run has used without a commit stays so: today's may be another."""
    revisions: dict[str, str | None] = {}

    def note(_: str, name: HubName, repo_type: str) -> HubName:
        revisions[_entry(name, repo_type)] = name.revision
        return name

    with suppress(ValidationError):  # resuming reports a run of another family
        _with_names(type(recipe).model_validate(checkpoint.manifest.recipe), note)
    return revisions | checkpoint.manifest.revisions


def _entry(name: HubName, repo_type: str) -> str:
    prefix = "datasets/" if repo_type == "dataset" else ""
    return f"{prefix}{name._replace(file=None)}"


def _with_names(value: Any, change: Callable[[str, HubName, str], HubName]) -> Any:
    """A copy of a recipe, or of a part of one, whose Hub names have passed through `change`."""
    if isinstance(value, tuple):
        return tuple(_with_names(item, change) for item in value)
    if not isinstance(value, Section):
        return value
    update = {key: _with_names(inner, change) for key, inner in value}
    if isinstance(value, HubSection):
        for key, name in value.hub_names().items():
            update[key] = str(change(key, name, value.repo_type))
    return value.model_copy(update={k: v for k, v in update.items() if v != getattr(value, k)})
