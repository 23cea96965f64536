import numpy as np
import pytest
import torch

from ds_train.families import load_recipe
from ds_train.family import Prompt
from ds_train.generation.flow import guide
from tests.helpers import build_family

REAL = (
    "You are an assistant designed to generate superior images with the superior degree of "
    "image-text alignment based on textual prompts or user prompts. <Prompt Start> "
)


def test_only_a_real_negative_prompt_gets_the_system_prompt():
    published = ["captions.system_prompt=auto"]
    assert load_recipe("lumina/tiny", published).sampling_texts(["cat"]) == ([REAL + "cat"], "")
    recipe = load_recipe("lumina/tiny", [*published, "sample.negative_prompt=blur"])
    assert recipe.sampling_texts([])[1] == REAL + "blur"
    assert load_recipe("lumina/tiny").sampling_texts(["cat"]) == (["cat"], "")


def test_guidance_and_its_norms():
    torch.manual_seed(0)
    conditional, unconditional = torch.randn(2, 2, 3, 4, 5)
    unconditional[1] = 1.1 * conditional[1]  # guidance shortens the second image's velocity
    plain = guide(conditional, unconditional, 4, "none", 1)
    torch.testing.assert_close(plain, unconditional + 4 * (conditional - unconditional))

    capped = guide(conditional, unconditional, 4, "cap", 1.5)
    torch.testing.assert_close(capped[0], plain[0] * 1.5 * conditional[0].norm() / plain[0].norm())
    torch.testing.assert_close(capped[1], plain[1])
    rows = guide(conditional, unconditional, 4, "rows", 1)
    torch.testing.assert_close(rows.norm(dim=3), conditional.norm(dim=3))


def generate(prompts, settings, calls=None):
    family = build_family(f"sample={{size: 16x8, steps: 4, shift: 1, solver: euler, {settings}}}")
    torch.manual_seed(0)
    model = family.build_model()
    if calls is not None:
        model.register_forward_pre_hook(lambda _, inputs: calls.append(inputs[1].tolist()))
    with torch.no_grad():
        return np.array(family.generate(model, [Prompt(text) for text in prompts]), int)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("guidance_until: 0.5", [[0, 0], [0.25, 0.25], [0.5], [0.75]]),
        ("guidance: 1", [[0], [0.25], [0.5], [0.75]]),
    ],
)
def test_the_unconditional_pass_runs_only_while_guided(settings, expected):
    calls = []
    assert generate(["a"], settings, calls).shape == (1, 8, 16, 3)
    assert calls == expected


def test_an_image_depends_on_its_seed_and_not_on_its_batch():
    prompts = ["a", "b c d", "a"]
    together = generate(prompts, "batch_size: 3")
    assert np.abs(together - generate(prompts, "batch_size: 1")).max() <= 1
    assert np.abs(together[0] - together[2]).max() <= 1
    assert np.abs(together - generate(prompts, "seed: 1")).mean() > 20
