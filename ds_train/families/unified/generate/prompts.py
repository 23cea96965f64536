"""From a prompt to the segments that training would have put before its answer or its image."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL.Image import Image

from ds_train.data.records.messages import IMAGE
from ds_train.errors import UserError
from ds_train.families.unified.data.batches import SegmentMaker
from ds_train.families.unified.data.documents import PLANNING_PROMPT, REASONING_PROMPT
from ds_train.families.unified.data.packing import Packer
from ds_train.families.unified.data.segments import Grid, Latents, Segment, Text
from ds_train.family import Prompt


class ImageRequest(NamedTuple):
    """An image to generate."""

    given: list[Segment]
    """Texts and images, in order."""
    start: Latents
    """Pure noise."""


@dataclass(frozen=True)
class Prompter:
    maker: SegmentMaker
    packer: Packer

    def is_drawing(self, prompt: Prompt) -> bool:
        recipe = self.maker.planner.recipe
        model = recipe.model
        task = prompt.entry.task if prompt.entry else "auto"
        task = recipe.sample.task if task == "auto" else task
        if task == "auto":
            is_conversation = len([m for m in prompt.messages if m.role != "system"]) > 1
            is_question = is_conversation or (prompt.image and model.understanding)
            task = "draw" if model.generation and not is_question else "answer"
        if task != "answer" and not model.generation:
            raise UserError(f"the model cannot {task}: it was trained with model.generation off.")
        if task == "answer" and prompt.image and not model.understanding:
            raise UserError("the model cannot read an image: model.understanding is off.")
        if task == "edit" and not prompt.image:
            raise UserError(f"the edit {prompt.text!r} needs an image: give --image, or its image.")
        return task != "answer"

    def question(self, prompt: Prompt) -> list[Segment]:
        def seen(image: Image) -> list[Segment]:
            grid = self.maker.planner.sizers.vit.grid(image.size, len(prompt.images))
            return [self.maker.seen(image, grid)]

        return self.checked([*self._thinking(REASONING_PROMPT), *self._in_order(prompt, seen)])

    def image_request(self, prompt: Prompt, seed: int) -> ImageRequest:
        maker, recipe = self.maker, self.maker.planner.recipe
        sizers, markers = maker.planner.sizers, maker.vocabulary.image_markers
        rng = np.random.default_rng((seed, 0))

        def condition(image: Image) -> list[Segment]:
            grid = sizers.latents.grid(image.size)
            latents = Latents(markers, grid, maker.canvas(image, grid, rng))
            if not recipe.model.understanding:
                return [latents]
            return [latents, maker.seen(image, sizers.vit_condition.grid(image.size))]

        given = [*self._thinking(PLANNING_PROMPT), *self._in_order(prompt, condition)]
        if not prompt.text.replace(IMAGE, "").strip():  # training shows a blank caption too
            given.append(maker.prompt(""))
        grid = self.grid_to_draw(prompt.images[-1] if prompt.image else None)
        start = maker.noised(Latents(markers, grid, None), 0.0, rng)
        return ImageRequest(self.checked(given), start)

    def grid_to_draw(self, given: Image | None) -> Grid:
        planner, architecture = self.maker.planner, self.packer.architecture
        if (size := planner.recipe.sample.size) is None:
            side = planner.recipe.images.latents.max_side
            return planner.sizers.latents.grid(given.size if given else (side, side))
        stride = planner.sizers.latents.stride
        if size[0] % stride or size[1] % stride:
            raise UserError(f"sample.size: each side must be a multiple of {stride} pixels.")
        longest = architecture.latent_grid * stride
        if max(size) > longest and not architecture.interpolate_positions:
            raise UserError(f"sample.size: the model has positions for sides up to {longest}.")
        return size[1] // stride, size[0] // stride

    def checked(self, segments: list[Segment]) -> list[Segment]:
        length = sum(self.packer.extent(segment).length for segment in segments)
        if length > self.maker.planner.recipe.chat.max_tokens:
            raise UserError(f"a prompt has {length:,} tokens, more than chat.max_tokens.")
        return segments

    def _thinking(self, system: str) -> list[Text]:
        return [self.maker.prompt(system)] if self.maker.planner.recipe.sample.think else []

    def _in_order(
        self, prompt: Prompt, show: Callable[[Image], list[Segment]]
    ) -> Iterator[Segment]:
        """Each text is a segment of its own, whoever said it."""
        images = iter(prompt.images)
        for message in prompt.conversation():
            if message.tools or message.tool_calls or message.role == "tool":
                raise UserError("a prompt uses tools, for which this family has no template.")
            has_marks = message.role == "user" and prompt.image
            pieces = message.content.split(IMAGE) if has_marks else [message.content]
            for number, words in enumerate(pieces):
                if number:
                    yield from show(next(images))
                if words.strip():
                    yield self.maker.prompt(words if message.role == "assistant" else words.strip())
