"""A conversation as something to ask a model: all before its last answer, and that answer."""

import json
import string
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ds_train.data.records import columns
from ds_train.data.records.conversations import OPTIONS, UNANSWERED, Tokens, conversation_in
from ds_train.data.records.messages import Message, as_text
from ds_train.data.records.parsing import parse_record, unpacked, without_missing
from ds_train.errors import SkipSample
from ds_train.recipe.family_schema import ChatSection


class Question(NamedTuple):
    messages: list[Message]
    """The last holds the tools."""
    answer: str | None = None
    options: Sequence[str] = ()
    """Of a multiple-choice question."""


def read_question(files: Mapping[str, bytes], settings: ChatSection, num_images: int) -> Question:
    stored = parse_record(files["json"]) if "json" in files else {}
    return question_in(stored, files, settings, num_images)


def question_in(
    stored: dict[str, Any], files: Mapping[str, bytes], settings: ChatSection, num_images: int
) -> Question:
    listed = _options(without_missing(stored))
    options = [as_text(option) for option in listed]
    record = {key: value for key, value in stored.items() if key not in OPTIONS}
    if all(isinstance(each, str) for each in listed):  # or a number could be an option itself
        for key in record.keys() & columns.ANSWERS:
            if type(record[key]) is int and 0 <= record[key] < len(options):
                record[key] = string.ascii_uppercase[record[key]]
    messages = conversation_in(record, files, settings, num_images, needs_answer=False)
    if isinstance(messages, Tokens):
        raise SkipSample("it has token ids, which do not tell its question from its answer")
    *asked, answer = messages
    if not asked or asked[-1].role == "system":
        raise SkipSample("it opens with an answer, to no question")
    text = asked[-1].content
    if not all(f"\n{option}" in text or f" {option}" in text for option in options):
        text += "".join(map("\n{}. {}".format, string.ascii_uppercase, options))
    asked[-1] = asked[-1]._replace(content=text, tools=answer.tools)
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in answer.tool_calls]
    written = "\n".join(filter(None, [answer.content, *calls]))
    return Question(asked, None if answer.content == UNANSWERED else written, options)


def _options(record: dict[str, Any]) -> list[Any]:
    listed: Any = next((unpacked(record[key]) for key in OPTIONS if record.get(key)), [])
    if isinstance(listed, dict):  # ARC's {text: [...], label: [...]}, or {A: ..., B: ...}
        labels = listed.get("label", [*listed])
        listed = listed.get("text", [*listed.values()])
        if not (isinstance(labels, list) and labels == [*string.ascii_uppercase[: len(labels)]]):
            raise SkipSample("its options are not labelled A, B, C and so on")
    if not isinstance(listed, list) or len(listed) > len(string.ascii_uppercase):
        raise SkipSample("its options are not a list of up to 26")
    return listed
