"""From a sample's record, in any of the usual layouts, to its messages or its ready-made tokens."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ds_train.data.records import columns
from ds_train.data.records.captions import DEFAULT_FIELDS, NoCaption, find_captions
from ds_train.data.records.messages import (
    IMAGE,
    Message,
    as_text,
    read_messages,
    read_tools,
    without_llava_line_breaks,
)
from ds_train.data.records.parsing import parse_record, unpacked, without_missing
from ds_train.errors import FilteredOut, SkipSample
from ds_train.recipe.family_schema import ChatSection

_UNSUPPORTED = ("video", "videos", "audio", "audios", "documents", "chat_template_kwargs")
_SAMPLE_WEIGHTS = ("loss_weight", "sample_weight", "loss_scale")
OPTIONS = ("choices", "options")
IGNORED_LABEL = -100
UNANSWERED = "\0"
"""Stands for an answer that a record lacks."""


class Tokens(NamedTuple):
    ids: np.ndarray  # [length], int64
    supervised: np.ndarray  # [length], bool: the tokens that the model learns to write


def read_conversation(
    files: Mapping[str, bytes], settings: ChatSection, num_images: int
) -> list[Message] | Tokens:
    stored = parse_record(files["json"]) if "json" in files else {}
    return conversation_in(stored, files, settings, num_images)


def conversation_in(
    stored: dict[str, Any],
    files: Mapping[str, bytes],
    settings: ChatSection,
    num_images: int,
    needs_answer: bool = True,
) -> list[Message] | Tokens:
    """The messages end with an answer to learn, and the user's hold an `IMAGE` for each image."""
    record = without_missing(stored)
    refuse_other_meanings(record)
    if "input_ids" in record:
        return ready_made_tokens(record)
    messages = _listed(record, num_images) or _question_and_answer(
        record, files, settings, num_images, needs_answer
    )
    if messages is None:
        found = ", ".join([*stored] if "json" in files else files) or "nothing"
        raise SkipSample(
            "it has no messages, conversations, texts, input_ids, or question and answer "
            f"(it has {found}; a table's can be renamed with the source's 'columns')"
        )
    if not needs_answer:
        messages = _ending_with_an_answer(messages)
    messages = _with_system_message(messages, record)
    kept = _well_rated(messages, record, settings)
    if num_images:
        kept = _with_images(kept, num_images, in_front=kept != messages or "texts" in record)
    return _with_tools_and_reasoning(_up_to_the_last_target(kept), record)


def _ending_with_an_answer(messages: list[Message]) -> list[Message]:
    if messages[-1].role == "assistant" and not messages[-1].is_empty:
        return messages
    asked = messages[:-1] if messages[-1].role == "assistant" else messages
    return [*asked, Message("assistant", UNANSWERED)]


def refuse_other_meanings(record: dict[str, Any]) -> None:
    if key := next((key for key in _UNSUPPORTED if unpacked(record.get(key))), None):
        raise SkipSample(f"it has {key}, which is not supported")
    if key := next((key for key in columns.PREFERENCES if record.get(key)), None):
        raise SkipSample(
            f"it is preference data, with '{key}'; give the recipe a 'preference' section or, to "
            "learn its chosen answers alone, name their column in the source's 'columns'"
        )
    for key in ("label", "kto_tag"):
        verdict = str(record.get(key)).lower()
        is_a_verdict = key == "kto_tag" or "completion" in record  # or else 0 may be a class
        if verdict == "false" or (verdict in ("0", "0.0") and is_a_verdict):
            raise SkipSample(f"its answer is marked as a bad one, by '{key}'")
    weights = (
        *_SAMPLE_WEIGHTS,
        *["weight"] * (not record.keys().isdisjoint(columns.MESSAGE_LISTS)),
    )
    for key in weights:
        if (weight := str(record.get(key, 1))) in ("0", "0.0"):
            raise FilteredOut(f"its '{key}' is 0")
        if weight not in ("1", "1.0"):
            raise SkipSample(f"its '{key}' is neither 0 nor 1, which is not supported")


def _listed(record: dict[str, Any], num_images: int) -> list[Message] | None:
    """Where the answer has a column of its own, the answers before it are only context."""
    answer = next((key for key in columns.ANSWERS if key in record), None)
    key = next((key for key in ("texts", *columns.MESSAGE_LISTS) if key in record), None)
    if key is None:
        if not any(are_messages(record.get(each)) for each in ("prompt", answer or "")):
            return None
        key = "prompt"
    messages = _said(record, key, "user", num_images) if key in record else []
    if key != "prompt" and not (answer and messages and messages[-1].role != "assistant"):
        return messages or None
    context = [message._replace(is_learned=False) for message in messages]
    return context + (_said(record, answer, "assistant", num_images) if answer else [])


def are_messages(value: Any) -> bool:
    items = unpacked(value)
    return isinstance(items, list) and any(
        isinstance(item, dict) and ("role" in item or "from" in item) for item in items
    )


def _said(record: dict[str, Any], key: str, role: str, num_images: int) -> list[Message]:
    """A list of messages, or one text in that role."""
    if key in ("prompt", *columns.ANSWERS) and not are_messages(record[key]):
        return [Message(role, as_text(record[key]))]
    return read_messages(record[key], key, num_images)


def _question_and_answer(
    record: dict[str, Any],
    files: Mapping[str, bytes],
    settings: ChatSection,
    num_images: int,
    needs_answer: bool,
) -> list[Message] | None:
    question = next((as_text(record[key]) for key in columns.QUESTIONS if key in record), None)
    answer = next((as_text(record[key]) for key in columns.ANSWERS if key in record), None)
    if question is not None:
        question = _with_passages(question, record)
    if num_images and question is None:
        question = settings.question
        try:
            answer = find_captions(files, DEFAULT_FIELDS)[1][0] if answer is None else answer
        except NoCaption:
            if needs_answer:
                raise
    if question is None and answer is None:
        return None
    if question is None:
        raise SkipSample(f"it has an answer, but nothing under {', '.join(columns.QUESTIONS)}")
    if answer is None and needs_answer:
        raise SkipSample(f"it has a question, but nothing under {', '.join(columns.ANSWERS)}")
    question = without_llava_line_breaks(question) if num_images else question
    earlier = unpacked(record.get("history", []))
    if not (
        isinstance(earlier, list) and all(isinstance(t, list) and len(t) == 2 for t in earlier)
    ):
        raise SkipSample("its 'history' is not a list of [question, answer] pairs")
    return [
        Message(role, as_text(text))
        for turn in [*earlier, [question, answer or ""]]
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]


def _with_passages(question: str, record: dict[str, Any]) -> str:
    """Alpaca and Dolly keep the passage apart from what is asked of it."""
    given = (record[key] for key in columns.PASSAGES if record.get(key, "") not in ("", []))
    passages = ["\n".join(map(as_text, p)) if isinstance(p, list) else as_text(p) for p in given]
    question = "\n\n".join([question, *passages])
    for key in OPTIONS:
        options = unpacked(record.get(key) or [])
        if not (isinstance(options, list) and all(str(each) in question for each in options)):
            raise SkipSample(
                f"its question lacks its '{key}'; to append them, give the source "
                f"'columns: {{context: {key}}}'"
            )
    return question


def _with_system_message(messages: list[Message], record: dict[str, Any]) -> list[Message]:
    """An empty one is none."""
    messages = [each for each in messages if each.role != "system" or each.content.strip()]
    own = [each.content for each in messages if each.role == "system"]
    key = "system" if own or "system" in record else "system_prompt"
    if not (stated := as_text(record.get(key, ""))).strip() or stated in own:
        return messages
    if own:
        raise SkipSample("its 'system' differs from its system message")
    return [Message("system", stated), *messages]


def _well_rated(
    messages: list[Message], record: dict[str, Any], settings: ChatSection
) -> list[Message]:
    """A turn is an answer with what was said since the last one. A missing rating passes."""
    poor_turns = set()
    for name, lowest in settings.min_ratings.items():
        ratings = unpacked(record.get(key := f"{name}_ratings", []))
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
    """Images stay where the user's messages mark them, and one mark may stand for all. Without
    marks they go before the first question. In any other message, a mark is text."""
    questions = [number for number, message in enumerate(messages) if message.role == "user"]
    num_marked = sum(messages[number].content.count(IMAGE) for number in questions)
    if not questions:
        raise SkipSample("it has an image, but no message by the user")
    if num_marked < num_images == sum(message.content.count(IMAGE) for message in messages):
        raise SkipSample("it has an image outside the user's messages")
    if num_marked not in (0, 1, num_images) and not in_front:
        raise SkipSample(f"it marks {num_marked} image(s) in its text, but has {num_images}")
    placed = list(messages)
    for number in questions:
        text = messages[number].content
        if num_marked and not in_front:
            text = text.replace(IMAGE, IMAGE * (num_images // num_marked))
        else:
            text = IMAGE * num_images * (number == questions[0]) + without(IMAGE, text)
        placed[number] = messages[number]._replace(content=text)
    return placed


def with_marks(messages: Sequence[Message], num_images: int) -> list[Message]:
    """For a prompt. Unless each of its images has a mark, all go before the first question."""
    plain = [
        each._replace(content=without_llava_line_breaks(each.content))
        if each.role == "user"
        else each
        for each in messages
    ]
    num_marked = sum(each.content.count(IMAGE) for each in plain if each.role == "user")
    return plain if num_marked == num_images else _with_images(plain, num_images, in_front=True)


def without(token: str, text: str) -> str:
    while token in text:  # removing one may join the halves of another
        text = text.replace(token, "")
    return text


def _up_to_the_last_target(messages: list[Message]) -> list[Message]:
    targets = [number for number, message in enumerate(messages) if message.is_target]
    if not targets and any(message.role == "assistant" for message in messages):
        raise SkipSample("each of its answers is marked as context, not to be learned")
    if not targets or any(messages[number].is_empty for number in targets):
        raise SkipSample("it has no answer by the assistant, or an empty one")
    return messages[: targets[-1] + 1]


def _with_tools_and_reasoning(messages: list[Message], record: dict[str, Any]) -> list[Message]:
    last = messages[-1]
    if tools := read_tools(record.get("tools") or record.get("functions")):
        last = last._replace(tools=tools)
    if record.get("reasoning_content") and not last.reasoning:
        last = last._replace(reasoning=as_text(record["reasoning_content"]))
    return [*messages[:-1], last]


def ready_made_tokens(record: dict[str, Any]) -> Tokens:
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
    value = unpacked(record[key])
    value = int(value) if isinstance(value, str) and value.isdecimal() else value  # a CSV cell
    numbers = value if isinstance(value, list) else [value]
    if not all(isinstance(number, int) and abs(number) < 2**63 for number in numbers):
        raise SkipSample(f"its '{key}' does not hold whole numbers")
    return np.array(numbers, np.int64)
