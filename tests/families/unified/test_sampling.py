"""The samplers' caches change nothing, and their rules are the published ones."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ds_train.data.sources.builtin.scenes import Scene
from ds_train.errors import UserError
from ds_train.families.unified.data.segments import Text
from ds_train.families.unified.generate.text import write_blocks
from ds_train.families.unified.recipe import PromptSection
from ds_train.generation.batching import alone
from ds_train.generation.flow import DualGuidance
from ds_train.generation.prompts import CutAnswer, Prompt
from ds_train.nn.encoders.vae import to_images
from ds_train.nn.rows import unpatchify
from tests.families.unified.helpers import generated, small_family, small_teacher, uncached_logits
from tests.helpers import decoded
from tests.text_helpers import CPU, starting_model

PICTURE = Scene.numbered(0).render()


def asking(task, text, image=None):
    return Prompt(text, image, entry=PromptSection(text=text, task=task))


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def lively(name, *overrides):
    family = small_family(name, *overrides)
    family.load_encoders(CPU, torch.float32)
    model, rng = starting_model(family, scale=8), torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if name.startswith(("llm2vae", "reg_output")):
            parameter.normal_(std=0.2, generator=rng)
    return family, model


def test_greedy_answers_equal_those_without_a_cache():
    family, model = lively("bagel", "sample.max_tokens=6")
    prompt = family.prompter.question(Prompt("Is <image> red?", PICTURE, system="Hm."))
    assert [type(segment).__name__ for segment in prompt] == ["Text", "Text", "VitImage", "Text"]
    ids = generated(family, model, family.write(prompt, 0))
    fed = np.array([family.vocabulary.start, *ids])
    logits = uncached_logits(family, model, [*prompt, Text(fed, "causal", np.arange(len(ids)))])
    logits[:, family.vocabulary.never_written] = -np.inf
    assert len(ids) == 6 and logits.argmax(dim=1).tolist() == ids


@pytest.mark.parametrize("renorm", ["global", "channel", "text_channel"])
def test_an_edit_follows_the_published_steps_without_a_cache(tmp_path, renorm):
    alignment = f"alignment={{teacher: {small_teacher(tmp_path)}, reg_weight: 1}}"
    settings = f"sample={{steps: 3, guidance_interval: [0.7, 1], renorm: {renorm}}}"
    family, model = lively("llada_o", alignment, settings)
    prompt = asking("edit", "go", PICTURE)
    (*conditions, text), start = family.prompter.image_request(prompt, 0)

    def velocities(context, state, t):
        target = replace(start, t=1 - t, canvas=conditions[0].canvas)
        batch, clean = family.prepare(family.collate([[*context, target]]))
        rows = clean.noised(batch.images)
        rows.values[-len(state[0]) :], rows.classes[-1:] = state
        outputs = model(batch.stream, batch.patches, rows)
        return -outputs.velocity[-len(state[0]) :], -outputs.class_velocity[-1:]

    def guided(v, no_text, no_image):
        def capped(y):
            norms = [x.norm() if renorm == "global" else x.norm(dim=1)[:, None] for x in (v, y)]
            return y * (norms[0] / norms[1]).clamp(max=1)

        a = no_text + 3 * (v - no_text)
        if renorm == "text_channel":
            return no_image + 2 * (capped(a) - no_image)
        return capped(no_image + 2 * (a - no_image))

    state = [torch.from_numpy(start.noise), torch.from_numpy(start.class_noise)[None]]
    for t, after in [(1.0, 6 / 7), (6 / 7, 0.6), (0.6, 0.0)]:
        each = [velocities(c, state, t) for c in ([*conditions, text], conditions, [text])]
        slopes = map(guided, *each) if t > 0.7 else each[0]
        state = [x - v * (t - after) for x, v in zip(state, slopes, strict=True)]
    expected = to_images(unpatchify(state[0], 4, *start.grid))[0]
    (drawn,) = family.generate(model, [prompt])
    np.testing.assert_allclose(np.asarray(drawn, float), np.asarray(expected, float), atol=1)


def test_image_guidance_applies_without_text_guidance():
    guidance = DualGuidance(1, 2, "none", 0)
    assert guidance.apply(*torch.tensor([3.0, 7, 1]).view(3, 1, 1)).item() == 5


class Scripted:
    """Stands in for a model that is sure of every other token of its answer."""

    def __init__(self, vocabulary, answer):
        self.vocabulary, self.answer = vocabulary, [0, *answer, *[vocabulary.end] * 50]
        self.packer, self.passes = SimpleNamespace(merges_segments=False), []

    def read(self, segments, context=None):
        yield []
        return [*(context or [None]), *(token for segment in segments for token in segment.ids)]

    def request(self, context, text, keeps):
        return SimpleNamespace(context=context, text=text, tokens=0)

    def serve(self, requests):
        return [self.step(each.context, each.text) for each in requests]

    def step(self, context, text):
        self.passes.append((len(text.ids), len(text.loss_at)))
        logits = torch.zeros(len(text.loss_at), self.vocabulary.size)
        for row, place in enumerate(text.loss_at + len(context) - 1):
            logits[row, self.answer[place]] = 5 if place % 2 else 20
        return logits, context, ()


@pytest.mark.parametrize(
    ("settings", "passes"),
    [
        ("length: adaptive", [(4, 3), (4, 2), (4, 1), (4, 4), (4, 2)]),
        ("length: fixed", [(16, 3), (16, 2), (16, 1), (16, 4), (16, 2)]),
        ("temperature: 0.1, top_k: 1", [(4, 3), (4, 2), (4, 1), (4, 4), (4, 2)]),
        ("threshold: null, block_steps: 2", [(4, 3), (4, 1), (4, 4), (4, 2)]),
    ],
)
def test_blocks_are_added_until_one_ends_the_answer(settings, passes):
    family = small_family("llada_o", f"sample={{block_size: 4, max_tokens: 15, {settings}}}")
    runner = Scripted(family.vocabulary, answer := [5, 6, 7, 8, 9])
    assert (
        decoded(write_blocks(runner, [], family.vocabulary, family.recipe.sample, 0), runner.serve)
        == answer
    )
    assert runner.passes == passes


def test_cached_blocks_see_what_training_shows_them():
    family, model = lively("llada_o")
    prompt = [*family.prompter.question(Prompt("What?", PICTURE)), Text(np.arange(8), "full")]
    block = Text(np.arange(8, 16), "full", np.arange(8))
    context = generated(family, model, family.runner.read(prompt))
    ((cached, *_),) = family.server(model, alone)([family.runner.request(context, block)])
    torch.testing.assert_close(
        cached, uncached_logits(family, model, [*prompt, block]), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("merges", [False, True])
def test_an_answer_has_no_mask_left_and_keeps_to_its_limit(merges):
    family, model = lively("llada_o", f"text.merge_segments={merges}", "sample.max_tokens=11")
    ids = generated(
        family, model, family.write(family.prompter.question(Prompt("What?", PICTURE)), 0)
    )
    assert len(ids) == 11 and not set(ids) & set(family.vocabulary.never_written)


def test_what_a_prompt_asks_for():
    family, model = lively("bagel", "sample={steps: 1, max_tokens: 1}")
    wide = PICTURE.resize((60, 30))
    prompts = [Prompt("a"), asking("edit", "a", wide), Prompt("a", wide)]
    drawn, edited, answer = family.generate(model, prompts)
    assert (drawn.size, edited.size, type(answer)) == ((24, 24), (24, 12), CutAnswer)


@pytest.mark.parametrize(
    ("override", "prompt", "message"),
    [
        ("sample.task=edit", Prompt("a"), "needs an image"),
        ("sample.size=10", Prompt("a"), "multiple of 4"),
        ("sample.size=28x8", Prompt("a"), "up to 24"),
        ("chat.max_tokens=5", Prompt("a" * 9), "more than chat.max_tokens"),
        ("model.generation=false", asking("draw", "a"), "cannot draw"),
        ("model.understanding=false", asking("answer", "a", PICTURE), "cannot read"),
    ],
)
def test_prompts_that_cannot_be_served(override, prompt, message):
    with pytest.raises(UserError, match=message):
        small_family("bagel", override).check_prompt(prompt)
