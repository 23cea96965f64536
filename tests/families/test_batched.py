"""An output depends on its prompt and its seed, and not on its batch or its rank."""

import random

import numpy as np
import pytest
import torch

from ds_train.data.records.messages import Message
from ds_train.data.sources.builtin.scenes import Scene
from ds_train.families.unified.modus.recipe import ModusPrompt
from ds_train.families.unified.recipe import PromptSection
from ds_train.family import Prompt
from ds_train.previews import parts_of
from tests.families.test_text_promises import SETTINGS
from tests.families.unified.helpers import small_family
from tests.families.unified.modus.helpers import small_modus
from tests.helpers import build_family
from tests.text_helpers import CPU, starting_model

SCENES = [Scene.numbered(number).render() for number in range(3)]


def family_of(name, *overrides):
    if name in SETTINGS:
        return build_family(*SETTINGS[name], *overrides, recipe=f"{name}/tiny")
    return small_modus(*overrides) if name == "modus" else small_family(name, *overrides)


def questions(name):
    rng, prompts = random.Random(0), []
    entry = None if name in SETTINGS else PromptSection(text="", task="answer")
    entry = ModusPrompt(task="answer") if name == "modus" else entry
    for number in range(7):
        texts = ["".join(rng.choices("abcdef", k=rng.randint(1, 30))) for _ in range(3)]
        messages = [*map(Message, ["user", "assistant", "user"], texts)][: 1 + number % 2 * 2]
        prompts.append(Prompt.of(messages, SCENES[: number % 3 * (name != "llada2")], entry))
    return prompts


def in_batches_of(name, prompts, *overrides):
    """The outputs one at a time, three at a time and all at once, and the passes of each."""
    outputs, passes = [], []
    family = family_of(name, *overrides)
    family.load_encoders(CPU, torch.float32)
    # As ids, since most bytes that random weights write would decode to the same character.
    (family.chat if name in SETTINGS else family.vocabulary).decode = str
    model = starting_model(family, scale=8)
    model.register_forward_pre_hook(lambda *_: passes.append(len(outputs)))
    for size in (1, 3, 32):
        settings = family.recipe.sample.model_copy(update={"batch_size": size})
        family.recipe = family.recipe.model_copy(update={"sample": settings})
        with torch.no_grad():
            outputs.append(family.generate(model, prompts))
    return outputs, np.bincount(passes)


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("nanovlm", "sample.temperature=0"),
        ("nanovlm", "sample.temperature=1"),
        ("llada2", "sample.temperature=0"),
        ("llada2", "diffusion.labels=shifted"),
        ("llada2", "diffusion.attention=full"),
        ("bagel", "sample.temperature=0"),
        ("llada_o", "sample.temperature=0"),
        ("llada_o", "text.merge_segments=true"),
        ("modus", "sample.temperature=0"),
    ],
)
def test_answers(name, variant):
    (alone, *batched), passes = in_batches_of(name, questions(name), variant, "sample.max_tokens=8")
    assert batched == [alone, alone] and len(set(alone)) > 2
    assert passes[0] > 3 * passes[2]


def test_images_boxes_and_answers_share_a_batch():
    prompts = [
        Prompt("a cat", SCENES[0], entry=ModusPrompt(targets=["depth", "det"])),
        Prompt("a dog", entry=ModusPrompt(task="draw")),
        Prompt("blue", SCENES[1], entry=ModusPrompt(task="edit")),
        *questions("modus")[:2],
    ]
    (alone, _, together), _ = in_batches_of("modus", prompts, "sample={steps: 2, max_tokens: 6}")
    for first, second in zip(map(parts_of, alone), map(parts_of, together), strict=True):
        for name, part in first.items():
            if isinstance(part, str):
                assert part == second[name]
            else:
                np.testing.assert_allclose(np.asarray(part, int), np.asarray(second[name]), atol=1)
