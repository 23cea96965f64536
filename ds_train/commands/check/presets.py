"""Known sizes in place of published models that cannot be read, so that a run can be planned."""

from typing import NamedTuple

from ds_train.checkpoint.revisions import Resolved
from ds_train.families import restore_recipe
from ds_train.recipe.schema import Recipe


class Presets(NamedTuple):
    recipe: Recipe
    names: list[str]
    """Those on the Hub that it does without."""

    @classmethod
    def of(cls, resolved: Resolved, recipe_name: str) -> "Presets":
        """A name without a commit is neither within reach, nor in the Hub's cache."""
        recipe, known = resolved.recipe, resolved.recipe.presets()
        missing = [n for n, commit in resolved.revisions.items() if not commit and n in known]
        if all(name.startswith("datasets/") for name in missing):
            return cls(recipe, [])
        overrides = [override for name in missing for override in known[name]]
        planned = restore_recipe(recipe.model_dump(mode="json"), recipe_name, overrides)
        return cls(planned.sketched(), [name.removeprefix("datasets/") for name in missing])

    @property
    def finding(self) -> str:
        return (
            f"The Hub did not give {' and '.join(self.names)}, so these are known sizes, with a "
            "token for each byte of text. Training needs the real files."
        )
