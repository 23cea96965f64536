"""From a sample's files, in the layout of any task, to its texts and images in order."""

import itertools
import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from enum import IntEnum
from typing import Any, Generic, NamedTuple, TypeVar

from ds_train.data.augmentation.captions import completed_caption
from ds_train.data.records import columns
from ds_train.data.records.captions import DEFAULT_FIELDS, as_captions, find_captions
from ds_train.data.records.conversations import Tokens, conversation_in
from ds_train.data.records.images import all_images, checked_image, in_numeric_order, is_image
from ds_train.data.records.messages import IMAGE
from ds_train.data.records.parsing import parse_record, unpacked, without_missing
from ds_train.data.samples import Sample
from ds_train.errors import FilteredOut, SkipSample
from ds_train.families.unified.recipe import INSTRUCTIONS, SourceTask, UnifiedRecipe

T = TypeVar("T", str, int)
VIDEO = "<video>"
# The published weights think only after these, so they are kept to the letter.
PLANNING_PROMPT = (
    "You should first think about the planning process in the mind and then generate the image. \n"
    "The planning process is enclosed within <think> </think> tags, i.e. <think> planning process "
    "here </think> image here"
)
REASONING_PROMPT = (
    "You should first think about the reasoning process in the mind and then provide the user with "
    "the answer. \nThe reasoning process is enclosed within <think> </think> tags, i.e. <think> "
    "reasoning process here </think> answer here"
)
_FILE = r"\S+\.\w+"
_SLOT = r"<img>\s*<\|image_([0-9]{1,6})\|>\s*</img>"


class Task(IntEnum):
    """Cached measures hold these numbers, and those of `Role`."""

    DRAW, EDIT, INTERLEAVE, ANSWER, TEXT, THINK = range(6)


class Role(IntEnum):
    PROMPT, ANSWER = 0, 1
    JOINED = 2
    """In an edit chain: the instructions before and after it, as one."""
    SEEN, VIDEO = 3, 4
    """For the ViT alone."""
    GIVEN, DRAWN = 5, 6
    SYSTEM = 7
    """A text that is never dropped."""

    @property
    def is_text(self) -> bool:
        return self <= Role.JOINED or self == Role.SYSTEM


class Entry(NamedTuple, Generic[T]):
    role: Role
    options: Sequence[T]
    """Wordings of a text, or the fields of an image or of a video's frames. Once measured: their
    lengths in tokens, or the places of those fields among the sample's."""


class DocumentReader:
    """One sample, read for one task."""

    def __init__(self, sample: Sample, recipe: UnifiedRecipe) -> None:
        self._files, self._members, self._recipe = sample.files, sample.visit.members, recipe
        self._source = sample.visit.settings
        stored = parse_record(self._files["json"]) if "json" in self._files else {}
        if isinstance(nested := unpacked(stored.get("record")), dict):
            # Its `image` names the images that the row holds.
            stored = {key: value for key, value in nested.items() if key != "video"} | stored
        hidden = _outranking(self._source.columns)
        self.record = {k: v for k, v in without_missing(stored).items() if k not in hidden}

    def task(self, stated: SourceTask) -> Task:
        if stated != "auto":
            return Task[stated.upper()]
        keys, num_images = self.record.keys(), sum(map(is_image, self._members))
        for key, value in self.record.items():
            is_file_name = isinstance(value, str) and is_image(value) and re.fullmatch(_FILE, value)
            if is_file_name and (key == "output" or not num_images):
                raise SkipSample(
                    f"its '{key}' names an image, which would not be read; rename it to image or "
                    "edited_img with the source's 'columns', or state the source's task"
                )
        if keys & {"instruction_list", "edited_prompt_list"} or self.named("edited_img"):
            return Task.EDIT
        if self.named("output"):
            return Task.INTERLEAVE
        answers = {*columns.ANSWERS, *columns.PREFERENCES} - {"rejected"}  # which may be a flag
        if keys & {"texts", "input_ids", *columns.MESSAGE_LISTS, *answers}:
            return Task.ANSWER
        if num_images > 1 and len(self.images()) > 1:
            return Task.EDIT
        if not num_images:
            return Task.TEXT
        return Task.DRAW if self._recipe.model.generation else Task.ANSWER

    def entries(self, task: Task) -> list[Entry[str]]:
        readers = (self._draw, self._edit, self._interleave, self._conversation, self._text)
        return list((*readers, self._think)[task]())

    def _think(self) -> Iterator[Entry[str]]:
        """An image to generate, or one edit, after the model's plan for it."""
        if not isinstance(plan := self.record.get("plan"), str) or not plan.strip():
            raise SkipSample("it has no text under 'plan', which the task think needs")
        (plan,) = as_captions(plan, "plan")
        *given, drawn = self._edit() if self.is_edit else self._draw()
        if len(given) > 2:
            raise SkipSample("it has several edits, but one plan")
        yield Entry(Role.SYSTEM, [PLANNING_PROMPT])
        yield from given
        yield Entry(Role.ANSWER, [plan if "<think>" in plan else f"<think>\n{plan}\n</think>"])
        yield drawn

    @property
    def is_edit(self) -> bool:
        return len(self.images()) > 1 or bool(self.named("edited_img"))

    def _draw(self) -> Iterator[Entry[str]]:
        if len(images := self.images()) != 1:
            raise SkipSample(f"it has {len(images)} images to generate, not one")
        yield Entry(Role.PROMPT, [completed_caption(c, self._source) for c in self.captions()])
        yield Entry(Role.DRAWN, images)

    def captions(self) -> list[str]:
        if isinstance(listed := self._listed("captions"), dict | list):
            return as_captions(listed, "captions") or [""]
        texts = [text for key, text in self.record.items() if key.startswith("caption_")]
        variants = as_captions([text for text in texts if isinstance(text, str)], "caption_*")
        variants = variants or self._answer_as_caption()
        try:
            captions = find_captions(self._files, (*DEFAULT_FIELDS, "prompt.txt"))[1]
        except SkipSample:
            if not variants:
                raise
            return variants
        return captions if any(captions) or not variants else variants

    def _answer_as_caption(self) -> list[str]:
        """Captioning data also serves for drawing, if it is one question and its answer."""
        with suppress(SkipSample):
            if self.record.keys() & columns.MESSAGE_LISTS:
                messages = conversation_in(self.record, self._files, self._recipe.chat, 1)
                if isinstance(messages, list) and len(messages) == 2:
                    return as_captions(messages[1].content, "its answer")
        return []

    def _edit(self) -> Iterator[Entry[str]]:
        if edited := self.named("edited_img"):
            plain = [self._checked(f) for f in self._members if is_image(f) and "." not in f]
            images = (self.named("src_img") or plain) + edited
        else:
            images = self._in_order()
        steps = self.instructions()
        if len(images) != len(steps) + 1 or not steps:
            raise SkipSample(
                f"it has {len(images)} image(s) for {len(steps)} edit(s), which need one more"
            )
        yield Entry(Role.GIVEN, images[:1])
        for number, (wordings, image) in enumerate(zip(steps, images[1:], strict=True)):
            if number:
                earlier = steps[number - 1]
                pairs = zip(itertools.cycle(earlier), itertools.cycle(wordings))
                some = itertools.islice(pairs, max(len(earlier), len(wordings)))
                yield Entry(Role.JOINED, [f"{first}. {second}." for first, second in some])
            yield Entry(Role.PROMPT, wordings)
            yield Entry(Role.DRAWN, [image])

    def instructions(self) -> list[list[str]]:
        """The wordings of each step."""
        if "instruction_list" in self.record:
            if not isinstance(listed := self._listed("instruction_list"), list):
                raise SkipSample("its 'instruction_list' is not a list")
            steps = [as_captions(step, "instruction_list") for step in listed]
        elif key := next((key for key in INSTRUCTIONS if key in self.record), None):
            value = self._listed(key) if key.endswith("_list") else self.record[key]
            steps = [as_captions(value, key)]
        elif "txt" in self._files:
            steps = [[text for text in find_captions(self._files, ["txt"])[1] if text]]
        else:
            raise SkipSample(f"it has no instruction_list, {', '.join(INSTRUCTIONS)} or .txt file")
        if not all(steps):
            raise SkipSample("one of its instructions is blank")
        return steps

    def _interleave(self) -> Iterator[Entry[str]]:
        if output := self.named("output"):
            inputs = self._inputs([f for f in self._members if is_image(f) and f != output[0]])
        else:
            images = self._in_order()
            inputs, output = dict(enumerate(images[:-1], start=1)), images[-1:]
        if not output:
            raise SkipSample("it has no image to generate")
        text = find_captions(self._files, (*DEFAULT_FIELDS, "json.instruction"))[1][0]
        pieces = re.split(_SLOT, text)
        slots = [int(number) for number in pieces[1::2]]
        if missing := [slot for slot in slots if slot not in inputs]:
            raise SkipSample(f"its text has a slot for image_{missing[0]}, which it lacks")
        yield from (Entry(Role.GIVEN, [inputs[n]]) for n in inputs if n not in slots)
        shown = set()
        for words, slot in itertools.zip_longest(pieces[::2], slots):
            if words.strip():
                yield Entry(Role.PROMPT, [words.strip()])
            if slot is not None:  # an image that has been shown could only be copied
                yield Entry(Role.GIVEN if slot in shown else Role.DRAWN, [inputs[slot]])
                shown.add(slot)
        yield Entry(Role.DRAWN, output[:1])

    def _inputs(self, fields: list[str]) -> dict[int, str]:
        """By the numbers of their slots. One alone may have any name."""
        matches = [re.match(r"image_([0-9]{1,6})\.", field) for field in fields]
        numbers = [int(match[1]) if match else 1 for match in matches]
        if len(fields) > 1 and not (all(matches) and len(set(numbers)) == len(fields)):
            raise SkipSample(f"its inputs ({', '.join(fields)}) are not image_1, image_2 and so on")
        return dict(sorted(zip(numbers, map(self._checked, fields), strict=True)))

    def _conversation(self) -> Iterator[Entry[str]]:
        record = self.record
        if frames := self.named("video"):
            shown = [Entry(Role.VIDEO, frames)]
            record = json.loads(json.dumps(record).replace(VIDEO, IMAGE))
        else:
            shown = [Entry(Role.SEEN, [field]) for field in self.images()]
        if shown and not self._recipe.model.understanding:
            raise FilteredOut("it has an image to read, but model.understanding is off")
        messages = conversation_in(record, self._files, self._recipe.chat, len(shown))
        if isinstance(messages, Tokens):
            raise SkipSample("it has token ids, where this family needs text")
        if any(each.tools or each.tool_calls or each.role == "tool" for each in messages):
            raise SkipSample("it uses tools, for which this family has no template")
        if any(each.reasoning for each in messages):
            raise SkipSample("it has reasoning_content, for which this family has no template")
        questions = [each.content for each in messages if each.role == "user"]
        marks = (mark for mark in (IMAGE, VIDEO) for text in questions if mark in text)
        if not shown and (mark := next(marks, None)):
            raise SkipSample(
                f"it marks {mark} in its text, but has no image (a table's column can be renamed "
                "with the source's 'columns')"
            )
        for message in messages:
            if message.is_target:
                yield Entry(Role.ANSWER, [message.content])
                continue
            pieces = message.content.split(IMAGE) if message.role == "user" else [message.content]
            for number, words in enumerate(pieces):
                if number:
                    yield shown.pop(0)
                if words.strip():
                    yield Entry(Role.PROMPT, [words.strip()])

    def _text(self) -> Iterator[Entry[str]]:
        try:
            text = find_captions(self._files, ("txt", "json.text"))[1][0]
        except SkipSample:
            if "txt" in self._files or "text" in self.record:
                raise
            found = ", ".join(self.record or self._members) or "nothing"
            raise SkipSample(
                f"it has no image, conversation or text (it has {found}; a table's columns can be "
                "renamed with the source's 'columns')"
            ) from None
        if not text:
            raise SkipSample("its text is blank")
        yield Entry(Role.ANSWER, [text])

    def images(self) -> list[str]:
        return all_images(self._members, self._recipe.data.max_pixels)

    def _in_order(self) -> list[str]:
        images = self.named("image_list") or self.images()
        numbers = {tuple(re.findall("[0-9]+", field)) for field in images}
        if len(images) > 1 and len(numbers - {()}) < len(images):
            raise SkipSample(
                f"the order of its images ({', '.join(images)}) is unknown; number them, or name "
                "them src_img and edited_img"
            )
        return images

    def _listed(self, key: str) -> Any:
        value = unpacked(self.record.get(key))
        if isinstance(value, str) and re.match(r"""[\[{]\s*['"]""", value):
            raise SkipSample(f"its '{key}' is not valid JSON, which takes double quotes")
        return value

    def named(self, name: str) -> list[str]:
        fields = [f for f in self._members if f.startswith(f"{name}.") and is_image(f)]
        return [self._checked(field) for field in in_numeric_order(fields)]

    def _checked(self, field: str) -> str:
        return checked_image(field, self._members, self._recipe.data.max_pixels)


def _outranking(mapped: Collection[str]) -> set[str]:
    """The keys that could be read in place of the columns that the user has chosen."""
    hidden = set[str]()
    if not set(mapped).isdisjoint(INSTRUCTIONS):
        hidden |= {"instruction_list", *INSTRUCTIONS}
    if not set(mapped).isdisjoint(columns.CAPTIONS):
        hidden |= set(columns.ANSWERS)
    return hidden - set(mapped)


def to_measures(task: int, entries: Sequence[Entry[int]]) -> list[int]:
    return [task, *(n for role, options in entries for n in (role, len(options), *options))]


def from_measures(measures: Sequence[int]) -> list[Entry[int]]:
    entries, at = [], 1
    while at < len(measures):
        role, count = measures[at : at + 2]
        at += 2 + count
        entries.append(Entry(Role(role), measures[at - count : at]))
    return entries
