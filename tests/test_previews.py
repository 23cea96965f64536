import pytest

from ds_train.errors import UserError
from ds_train.families import load_recipe
from ds_train.previews import preview_prompts
from tests.helpers import image_bytes


def test_each_preview_prompt_gets_its_own_image_or_none(tmp_path):
    (picture := tmp_path / "a.png").write_bytes(image_bytes((5, 3)))
    overrides = ["sample.prompts=[one, two]", f"sample.images=[null, {picture}]"]
    first, second = preview_prompts(load_recipe("nanovlm/tiny", overrides).sample)
    assert (first.text, first.image, second.text, second.image.size) == ("one", None, "two", (5, 3))
    with pytest.raises(UserError, match="one entry for each of the 1 prompts"):
        load_recipe("nanovlm/tiny", [*overrides, "sample.prompts=[one]"])
