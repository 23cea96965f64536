"""What a model is asked to generate, and what it gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from PIL.Image import Image

from ds_train.data.records.conversations import with_marks
from ds_train.data.records.images import decode_image
from ds_train.data.records.messages import IMAGE, Message
from ds_train.data.records.questions import Question
from ds_train.data.samples import Sample


@dataclass(frozen=True)
class Prompt:
    text: str
    image: Image | None = None
    system: str = ""
    entry: Any = None
    """Its entry in `sample.prompts`, in a family whose prompts have keys of their own."""
    seed: int | None = None
    """By default, `sample.seed`."""
    more_images: Sequence[Image] = ()
    """After `image`. Only the bundled families get any, or `messages`."""
    messages: Sequence[Message] = ()
    """A whole conversation, of which `text` and `system` are then only for show."""

    @classmethod
    def of(
        cls, messages: Sequence[Message], images: Sequence[Image] = (), entry: Any = None
    ) -> Self:
        system = messages[0].content if messages[0].role == "system" else ""
        text = messages[-1].content.removeprefix(IMAGE * len(images))
        return cls(text, system=system, entry=entry, messages=messages).with_images(images)

    def with_images(self, images: Sequence[Image]) -> Self:
        return replace(self, image=next(iter(images), None), more_images=images[1:])

    @property
    def images(self) -> list[Image]:
        return [self.image, *self.more_images] if self.image else []

    def conversation(self) -> list[Message]:
        """The user's messages hold a mark for each image."""
        messages = [*self.messages] or [Message("user", self.text)]
        if self.system and messages[0].role != "system":
            messages.insert(0, Message("system", self.system))
        return with_marks(messages, len(self.images)) if self.image else messages


@dataclass(frozen=True)
class Case:
    """A sample as something to generate for."""

    prompt: Prompt
    reference: str | None = None
    """Its answer."""
    options: Sequence[str] = ()
    """Of a multiple-choice question."""
    image_fields: Sequence[str] = ()
    """The sample's files that are the prompt's images."""
    is_assessed: bool = False
    """Whether `assess` has a score for it."""

    @classmethod
    def of(
        cls, question: Question, sample: Sample, fields: Sequence[str] = (), entry: Any = None
    ) -> Self:
        images = [decode_image(sample.files[field]) for field in fields]
        prompt = Prompt.of(question.messages, images, entry)
        return cls(prompt, question.answer, question.options, fields)


class Answer(str):
    tokens = passes = 0
    """Those that were written, with the end token, and the forward passes if they were counted."""


class CutAnswer(Answer):
    """One that `sample.max_tokens` ended, and not the model."""


def as_answer(text: str, num_tokens: int, limit: int, passes: int = 0) -> str:
    if num_tokens < limit and not passes:
        return text
    answer = CutAnswer(text) if num_tokens >= limit else Answer(text)
    answer.tokens, answer.passes = min(num_tokens + 1, limit), passes
    return answer


Output = Image | str | Mapping[str, Image | str]
"""What a prompt gives: an image, a text, or several by name."""
