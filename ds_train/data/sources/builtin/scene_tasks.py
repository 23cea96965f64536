"""`builtin:edits` and `builtin:questions`: the built-in scenes, changed and asked about.

Runs resume on these shards, so what a version draws must never change.
"""

import json
import random
from dataclasses import replace
from pathlib import Path

from ds_train.data.sources.builtin.scenes import BACKGROUNDS, COLORS, Scene, drawn_shards

SCENE_TASKS_VERSION = 1
_WORDINGS = {"color": ["make it {}", "paint it {}"], "background": ["put it on {}"]}
_QUESTIONS = {"color": "Which color?", "shape": "Which shape?", "background": "On what?"}


def edit_shards() -> Path:
    return drawn_shards(f"edits-v{SCENE_TASKS_VERSION}", _edit_chain)


def question_shards() -> Path:
    return drawn_shards(f"questions-v{SCENE_TASKS_VERSION}", _conversation)


def _edit_chain(number: int) -> dict[str, bytes]:
    """A scene, then its colour and its background changed, in either order."""
    # `random()` is the one method whose values Python keeps the same across releases.
    draw = random.Random(-1 - number).random
    scenes, instructions = [Scene.numbered(number)], []
    for trait in sorted(_WORDINGS, key=lambda _: draw()):
        options = COLORS if trait == "color" else BACKGROUNDS
        others = [option for option in options if option != getattr(scenes[-1], trait)]
        value = others[int(draw() * len(others))]
        scenes.append(replace(scenes[-1], **{trait: value}))  # type: ignore[arg-type]
        instructions.append([wording.format(value) for wording in _WORDINGS[trait]])
    images = {f"{step}.bmp": scene.bitmap() for step, scene in enumerate(scenes)}
    return images | {"json": json.dumps({"instruction_list": instructions}).encode()}


def _conversation(number: int) -> dict[str, bytes]:
    draw, scene = random.Random(-1 - number).random, Scene.numbered(number)
    traits = sorted(_QUESTIONS, key=lambda _: draw())[: 1 + int(2 * draw())]
    turns = [{"user": _QUESTIONS[trait], "assistant": getattr(scene, trait)} for trait in traits]
    return {"bmp": scene.bitmap(), "json": json.dumps({"texts": turns}).encode()}
