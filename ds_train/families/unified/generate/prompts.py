"""From a prompt to the segments that training would have put before its answer or its image."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL.Image import Image

from ds_train.data.records.conversations import without
from ds_train.data.records.messages import IMAGE
from ds_train.errors import UserError
from ds_train.families.unified.data.batches import SegmentMaker
from ds_train.families.unified.data.packing import Packer
from ds_train.families.unified.data.segments import Grid, Latents, Segment
from ds_train.family import Prompt


class ImageRequest(NamedTuple):
    """An image to generate."""

    conditions: list[Segment]
    text: Segment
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
            return model.generation and not (prompt.image and model.understanding)
        if task != "answer" and not model.generation:
            raise UserError(f"the model cannot {task}: it was trained with model.generation off.")
        if task == "answer" and prompt.image and not model.understanding:
            raise UserError("the model cannot read an image: model.understanding is off.")
        if task == "edit" and not prompt.image:
            raise UserError(f"the edit {prompt.text!r} needs an image: give --image, or its image.")
        return task != "answer"

    def question(self, prompt: Prompt) -> list[Segment]:
        """The image stands where `<image>` marks it, or else first."""
        maker, before, after = self.maker, "", prompt.text
        seen: list[Segment] = []
        if prompt.image:
            seen = [maker.seen(prompt.image, maker.planner.sizers.vit.grid(prompt.image.size))]
            if after.count(IMAGE) == 1 and not after.endswith(f"\n{IMAGE}"):
                before, after = after.split(IMAGE)
            after = without(IMAGE, after)

        def words(*texts: str) -> list[Segment]:
            return [maker.prompt(text.strip()) for text in texts if text.strip()]

        return self.checked([*words(prompt.system, before), *seen, *words(after)])

    def image_request(self, prompt: Prompt, number: int) -> ImageRequest:
        """Each prompt's `number` gives it its own noise."""
        maker, recipe = self.maker, self.maker.planner.recipe
        sizers, markers = maker.planner.sizers, maker.vocabulary.image_markers
        rng = np.random.default_rng((recipe.sample.seed, number))
        conditions: list[Segment] = []
        if image := prompt.image:
            grid = sizers.latents.grid(image.size)
            conditions.append(Latents(markers, grid, maker.canvas(image, grid, rng)))
            if recipe.model.understanding:
                conditions.append(maker.seen(image, sizers.vit_condition.grid(image.size)))
        start = maker.noised(Latents(markers, self.grid_to_draw(image), None), 0.0, rng)
        *_, text = self.checked([*conditions, maker.prompt(prompt.text.strip())])
        return ImageRequest(conditions, text, start)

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
