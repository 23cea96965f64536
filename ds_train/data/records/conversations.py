"""From a sample's record, in any of the usual layouts, to its messages or its ready-made tokens."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ds_train.data.records import columns
from ds_train.data.records.captions import DEFAULT_FIELDS, find_captions, parse_record
from ds_train.errors import FilteredOut, SkipSample
from ds_train.recipe.text_schema import ChatSection

IMAGE = "<image>"  # in a message, where the next of the sample's pictures stands
IGNORED_LABEL = -100
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"} | {
    role: role for role in ("system", "user", "assistant")
}
_SPEAKERS = ("user", "assistant")
_OTHER_MEDIA = ("video", "videos", "audio", "audios")


class Message(NamedTuple):
    role: str
    content: str


class Tokens(NamedTuple):
    ids: np.ndarray  # [length], int64
    supervised: np.ndarray  # [length], bool: the tokens that the model learns to write


def read_conversation(
    files: Mapping[str, bytes], settings: ChatSection, num_images: int
) -> list[Message] | Tokens:
    stored = parse_record(files["json"]) if "json" in files else {}
    return conversation_in(stored, files, settings, num_images)


def conversation_in(
    stored: dict[str, Any], files: Mapping[str, bytes], settings: ChatSection, num_images: int
) -> list[Message] | Tokens:
    """Messages end with the assistant's, and hold an `IMAGE` for each of the pictures."""
    record = without_missing(stored)
    if media := next((key for key in _OTHER_MEDIA if record.get(key)), None):
        raise SkipSample(f"it has {media}, which is not supported")
    if "input_ids" in record:
        return _ready_made_tokens(record)
    messages = _listed(record, num_images) or _question_and_answer(
        record, files, settings, num_images
    )
    if messages is None:
        found = ", ".join([*stored] if "json" in files else files) or "nothing"
        raise SkipSample(
            "it has no messages, conversations, texts, input_ids, or question and answer "
            f"(it has {found}; a table's can be renamed with the source's 'columns')"
        )
    if "system" in record and not any(message.role == "system" for message in messages):
        messages.insert(0, Message("system", _text(record["system"])))
    kept = _well_rated(messages, record, settings)
    if num_images:
        kept = _with_images(kept, num_images, in_front=kept != messages or "texts" in record)
    while kept and kept[-1].role != "assistant":
        kept.pop()
    if not kept or not all(content.strip() for role, content in kept if role == "assistant"):
        raise SkipSample("it has no answer by the assistant, or an empty one")
    return kept


def without_missing(record: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if not _is_missing(value)}


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # as pandas writes it


def _listed(record: dict[str, Any], num_images: int) -> list[Message] | None:
    lists = [key for key in ("texts", *columns.MESSAGE_LISTS) if key in record][:1]
    lists = lists or [key for key in ("prompt", "completion") if isinstance(record.get(key), list)]
    items = [item for key in lists for item in _items(record, key)]
    if lists == ["texts"] or any(item.get("assistant") and item.get("user") for item in items):
        return [Message(role, _text(turn.get(role))) for turn in items for role in _SPEAKERS]
    return [_message(item, num_images) for item in items] or None


def _items(record: dict[str, Any], key: str) -> list[dict[str, Any]]:
    items = _unpacked(record, key)
    if isinstance(items, dict) and all(isinstance(column, list) for column in items.values()):
        # Older releases of `datasets` store a list of objects as an object of lists.
        items = [dict(zip(items, row, strict=True)) for row in zip(*items.values(), strict=False)]
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        raise SkipSample(f"its '{key}' is not a list of objects")
    return items


def _unpacked(record: dict[str, Any], key: str) -> Any:
    """A CSV cell holds a list as JSON text."""
    try:
        return json.loads(record[key]) if isinstance(record[key], str) else record[key]
    except json.JSONDecodeError:
        raise SkipSample(f"its '{key}' is text, not a list") from None


def _message(item: dict[str, Any], num_images: int) -> Message:
    speaker = item.get("role") or item.get("from")
    if (role := _ROLES.get(str(speaker).lower())) is None:
        raise SkipSample(f"a message has the role {speaker!r}, not one of {', '.join(_ROLES)}")
    if item.get("weight") not in (None, 1):
        raise SkipSample("a message has a weight, which is not supported")
    if item.get("tool_calls"):
        raise SkipSample("it has tool calls, which are not supported")
    content = (
        item["value"] if item.get("content") is None and "value" in item else item.get("content")
    )
    if isinstance(content, list):
        return Message(role, "".join(_part(part, num_images) for part in content))
    return Message(
        role, _without_llava_line_breaks(_text(content)) if num_images else _text(content)
    )


def _part(part: Any, num_images: int) -> str:
    kind = part.get("type") if isinstance(part, dict) else "text"
    if kind in ("image", "image_url"):
        if not num_images:
            raise SkipSample("a message shows an image, but the sample has none")
        return IMAGE
    if kind != "text":
        raise SkipSample(f"a message has a part of type {kind!r}, which is not supported")
    return _text(part.get("text") if isinstance(part, dict) else part)


def _without_llava_line_breaks(text: str) -> str:
    """LLaVA writes the marker on a line before or after the question, and means the same."""
    if text.count(IMAGE) == 1 and text.endswith(f"\n{IMAGE}"):
        return IMAGE + text.removesuffix(f"\n{IMAGE}")
    return text.replace(f"{IMAGE}\n", IMAGE)


def _question_and_answer(
    record: dict[str, Any], files: Mapping[str, bytes], settings: ChatSection, num_images: int
) -> list[Message] | None:
    question = next((_text(record[key]) for key in columns.QUESTIONS if key in record), None)
    answer = next((_text(record[key]) for key in columns.ANSWERS if key in record), None)
    if question is not None:  # Alpaca and Dolly keep the passage apart from what is asked of it
        question = "\n\n".join(
            [question, *(_text(record[k]) for k in columns.PASSAGES if record.get(k))]
        )
    if num_images and question is None:
        question = settings.question
        answer = find_captions(files, DEFAULT_FIELDS)[1][0] if answer is None else answer
    if question is None and answer is None:
        return None
    if question is None:
        raise SkipSample(f"it has an answer, but nothing under {', '.join(columns.QUESTIONS)}")
    if answer is None:
        raise SkipSample(f"it has a question, but nothing under {', '.join(columns.ANSWERS)}")
    question = _without_llava_line_breaks(question) if num_images else question
    earlier = _unpacked(record, "history") if "history" in record else []
    if not (
        isinstance(earlier, list) and all(isinstance(t, list) and len(t) == 2 for t in earlier)
    ):
        raise SkipSample("its 'history' is not a list of [question, answer] pairs")
    turns = [*earlier, [question, answer]]
    return [
        Message(*pair) for turn in turns for pair in zip(_SPEAKERS, map(_text, turn), strict=True)
    ]


def _text(value: Any) -> str:
    if _is_missing(value):
        raise SkipSample("a message is missing")
    if isinstance(value, int | float):  # an answer such as 42 or true
        return json.dumps(value)
    if not isinstance(value, str):
        raise SkipSample("a message is not text")
    if re.search("[\ud800-\udfff]", value):  # JSON can spell these, and no tokenizer takes them
        raise SkipSample("a message is not valid Unicode")
    return value.replace("\r\n", "\n")


def _well_rated(
    messages: list[Message], record: dict[str, Any], settings: ChatSection
) -> list[Message]:
    """A turn is an answer with what was said since the last one. A missing rating passes."""
    poor_turns = set()
    for name, lowest in settings.min_ratings.items():
        ratings = _unpacked(record, key) if (key := f"{name}_ratings") in record else []
        if not isinstance(ratings, list) or not all(
            isinstance(rating, int | float | None) for rating in ratings
        ):
            raise SkipSample(f"its '{key}' is not a list of numbers")
        poor_turns |= {turn for turn, r in enumerate(ratings) if r is not None and r < lowest}
    kept, turn = [], 0
    for message in messages:
        if message.role == "system" or turn not in poor_turns:
            kept.append(message)
        turn += message.role == "assistant"
    if turn and poor_turns >= set(range(turn)):
        raise FilteredOut("every turn is rated below chat.min_ratings")
    return kept


def _with_images(messages: list[Message], num_images: int, in_front: bool) -> list[Message]:
    """Images stay where they are marked, and one mark may stand for all of them. Without marks
    they go before the first question."""
    num_marked = sum(message.content.count(IMAGE) for message in messages)
    if num_marked and not in_front:
        if num_marked not in (1, num_images):
            raise SkipSample(f"it marks {num_marked} image(s) in its text, but has {num_images}")
        if any(IMAGE in message.content for message in messages if message.role != "user"):
            raise SkipSample("it has an image outside the user's messages")
        at_each_mark = IMAGE * (num_images // num_marked)
        return [Message(role, content.replace(IMAGE, at_each_mark)) for role, content in messages]
    unmarked = [Message(role, without(IMAGE, content)) for role, content in messages]
    for position, (role, content) in enumerate(unmarked):
        if role == "user":
            unmarked[position] = Message(role, IMAGE * num_images + content)
            return unmarked
    raise SkipSample("it has an image, but no message by the user")


def without(token: str, text: str) -> str:
    while token in text:  # removing one may join the halves of another
        text = text.replace(token, "")
    return text


def _ready_made_tokens(record: dict[str, Any]) -> Tokens:
    ids = _whole_numbers(record, "input_ids")
    supervised = np.ones(len(ids), bool)
    if "labels" in record:
        labels = _whole_numbers(record, "labels")
        supervised = labels != IGNORED_LABEL
        if len(labels) != len(ids) or (labels != ids)[supervised].any():
            raise SkipSample(f"each of its labels must be the id at that place, or {IGNORED_LABEL}")
    elif key := next((key for key in columns.PROMPT_LENGTHS if key in record), None):
        length = _whole_numbers(record, key)
        if len(length) != 1 or length[0] < 0:
            raise SkipSample(f"its '{key}' is not one length")
        supervised[: length[0]] = False
    for mask in columns.ANSWER_MASKS:
        supervised &= _mask(record, mask, len(ids))
    is_real = _mask(record, "attention_mask", len(ids))
    return Tokens(ids[is_real], supervised[is_real])


def _mask(record: dict[str, Any], key: str, length: int) -> np.ndarray:
    mask = _whole_numbers(record, key) != 0 if key in record else np.ones(length, bool)
    if len(mask) != length:
        raise SkipSample(f"its '{key}' is not as long as its input_ids")
    return mask


def _whole_numbers(record: dict[str, Any], key: str) -> np.ndarray:
    value = _unpacked(record, key)
    numbers = value if isinstance(value, list) else [value]
    if not all(isinstance(number, int) and abs(number) < 2**63 for number in numbers):
        raise SkipSample(f"its '{key}' does not hold whole numbers")
    return np.array(numbers, np.int64)
