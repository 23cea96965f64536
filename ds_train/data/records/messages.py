"""A record's list of messages, as OpenAI, ShareGPT, LLaMA-Factory and ms-swift each write one."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ds_train.data.records.normalize import IMAGE_PARTS
from ds_train.data.records.parsing import Spelled, is_missing, unpacked, without_missing
from ds_train.errors import SkipSample

IMAGE = "<image>"  # in a user's message, where the next of the sample's images stands
_CALL = "tool_call"
_SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model"),
    "tool": ("tool", "observation", "function", "tool_response", "ipython"),
    _CALL: ("function_call", "tool_call"),
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}
_TURNS = (("user", "assistant"), ("human", "assistant"), ("human", "gpt"), ("input", "output"))
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_WEIGHTS = ("loss", "train", "training", "weight", "loss_weight", "loss_scale")
# Any other key is taken for metadata, such as an id or a time.
_OF_MEANING = re.compile(r"loss|mask|weight|train|ignore|audio|video|refusal|channel|recipient")


class Message(NamedTuple):
    role: str
    content: str
    is_learned: bool = True
    """Of an answer. Otherwise it is only context."""
    reasoning: str = ""
    tool_calls: tuple[dict[str, Any], ...] = ()
    names: tuple[tuple[str, str], ...] = ()
    """Its `name` and `tool_call_id`, for a template that reads them."""
    tools: tuple[dict[str, Any], ...] = ()
    """Those that the conversation may call. Its last message holds them."""

    @property
    def is_target(self) -> bool:
        return self.role == "assistant" and self.is_learned

    @property
    def is_empty(self) -> bool:
        return not (self.content.strip() or self.tool_calls)


def read_messages(value: Any, key: str, num_images: int) -> list[Message]:
    messages: list[Message] = []
    for item in _items(value, key):
        for message in _messages_of(item, num_images):
            if message.role != _CALL:
                messages.append(message)
            elif messages and messages[-1].role == "assistant":  # an answer that goes on to call
                calls = (*messages[-1].tool_calls, *message.tool_calls)
                is_learned = messages[-1].is_learned and message.is_learned
                messages[-1] = messages[-1]._replace(tool_calls=calls, is_learned=is_learned)
            else:
                messages.append(message._replace(role="assistant"))
    return messages


def role_of(item: dict[str, Any]) -> str | None:
    role = _ROLES.get(str(_speaker(item)).lower())
    return "assistant" if role == _CALL else role


def _speaker(item: dict[str, Any]) -> Any:
    return item.get("role") or item.get("from")


def read_tools(value: Any) -> tuple[dict[str, Any], ...]:
    tools = _objects(value or [], "tools")
    return tuple(t if "function" in t else {"type": "function", "function": t} for t in tools)


def as_text(value: Any) -> str:
    if is_missing(value):
        raise SkipSample("a message is missing")
    if isinstance(value, int | float):  # an answer such as 42, 1.50 or true
        return value.text if isinstance(value, Spelled) else json.dumps(value)
    if not isinstance(value, str):
        raise SkipSample("a message is not text")
    return _valid(value).replace("\r\n", "\n")


def without_llava_line_breaks(text: str) -> str:
    """LLaVA writes the mark on a line before or after the question, and means the same."""
    if text.count(IMAGE) == 1 and text.endswith(f"\n{IMAGE}"):
        return IMAGE + text.removesuffix(f"\n{IMAGE}")
    return text.replace(f"{IMAGE}\n", IMAGE)


def _valid(text: str) -> str:
    if re.search("[\ud800-\udfff]", text):  # JSON can spell these, and no tokenizer takes them
        raise SkipSample("a message is not valid Unicode")
    return text


def _items(value: Any, key: str) -> list[dict[str, Any]]:
    if isinstance(items := unpacked(value), str):
        raise SkipSample(f"its '{key}' is text, not a list")
    if isinstance(items, dict) and all(isinstance(column, list) for column in items.values()):
        # Older releases of `datasets` store a list of objects as an object of lists.
        items = [dict(zip(items, row, strict=True)) for row in zip(*items.values(), strict=False)]
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        raise SkipSample(f"its '{key}' is not a list of objects")
    return items


def _messages_of(stored: dict[str, Any], num_images: int) -> Iterator[Message]:
    """One, or those of a whole turn, as in {"user": ..., "assistant": ...}."""
    item = without_missing(stored)  # a table gives every message the keys of all
    turn = next((keys for keys in _TURNS if stored.keys() >= set(keys)), None)
    if turn is None or "role" in item or "from" in item:
        yield _message(item, num_images)
        return
    if "system" in item:
        yield Message("system", as_text(item["system"]))
    yield Message("user", as_text(item.get(turn[0])))
    yield Message("assistant", as_text(item.get(turn[1])), _is_learned(item, "assistant"))


def _message(item: dict[str, Any], num_images: int) -> Message:
    speaker = _speaker(item)
    if (role := _ROLES.get(str(speaker).lower())) is None:
        raise SkipSample(f"a message has the role {speaker!r}, not one of {', '.join(_ROLES)}")
    content = item.get("content", item.get("value"))
    is_learned = _is_learned(item, "assistant" if role == _CALL else role)
    if role == _CALL:
        return Message(role, "", is_learned, tool_calls=_calls(content))
    message = Message(
        role,
        "",
        is_learned,
        reasoning=next((as_text(item[key]) for key in _REASONING if item.get(key)), ""),
        tool_calls=_calls(item.get("tool_calls") or item.get("function_call") or []),
        names=tuple((key, as_text(item[key])) for key in ("name", "tool_call_id") if key in item),
    )
    if role == "tool" and isinstance(content, dict | list) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    if isinstance(content, list):
        for part in content:
            message = _with_part(message, part, num_images)
        return message
    text = as_text("" if content is None and message.tool_calls else content)
    has_marks = num_images and role == "user"
    return message._replace(content=without_llava_line_breaks(text) if has_marks else text)


def _are_parts(content: Any) -> bool:
    kinds = (*_TEXT_PARTS, *IMAGE_PARTS)
    return bool(content) and all(isinstance(p, dict) and p.get("type") in kinds for p in content)


def _with_part(message: Message, stored: Any, num_images: int) -> Message:
    part = without_missing(stored) if isinstance(stored, dict) else {"type": "text", "text": stored}
    kind = part.get("type")
    _refuse_keys(part.keys() - {kind}, "a message's part")
    if kind in IMAGE_PARTS:
        if not num_images:
            raise SkipSample("a message shows an image, but the sample has none")
        if message.role != "user":
            raise SkipSample("it has an image outside the user's messages")
        return message._replace(content=message.content + IMAGE)
    value = next((part[key] for key in ("text", "value", "content", kind) if key in part), None)
    if kind in _TEXT_PARTS:
        return message._replace(content=message.content + as_text(value))
    if kind in _REASONING:
        return message._replace(reasoning=message.reasoning + as_text(value))
    if kind == _CALL:
        return message._replace(tool_calls=(*message.tool_calls, *_calls(value)))
    raise SkipSample(f"a message has a part of type {kind!r}, which is not supported")


def _is_learned(item: dict[str, Any], role: str) -> bool:
    _refuse_keys({key for key in item if item[key] not in ([], "")} - {*_WEIGHTS}, "a message")
    weights = {key: str(item[key]).lower() for key in _WEIGHTS if key in item}
    for key, weight in weights.items():
        if weight not in ("0", "0.0", "false", "1", "1.0", "true"):
            raise SkipSample(f"a message's '{key}' is neither 0 nor 1, which is not supported")
        # Only answers have a `weight` in OpenAI's format, but tables fill it in for the rest.
        if role != "assistant" and key != "weight" and weight in ("1", "1.0", "true"):
            raise SkipSample(f"its '{key}' asks to learn a {role} message, which is not supported")
    return role != "assistant" or {*weights.values()} <= {"1", "1.0", "true"}


def _refuse_keys(keys: set[Any], owner: str) -> None:
    if unknown := sorted(key for key in keys if _OF_MEANING.search(str(key))):
        raise SkipSample(f"{owner} has '{unknown[0]}', which is not supported")


def _calls(value: Any) -> tuple[dict[str, Any], ...]:
    """In the form that chat templates take, with the arguments as an object."""
    calls = []
    for stored in _objects(value, "tool calls"):
        function = stored.get("function") or stored
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise SkipSample("one of its tool calls has no name")
        arguments = unpacked(function.get("arguments") or function.get("parameters") or {})
        call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        calls.append(call | ({"id": stored["id"]} if stored.get("id") else {}))
    return tuple(calls)


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    listed = unpacked(value)
    listed = [*map(unpacked, listed)] if isinstance(listed, list) else [listed]
    if not all(isinstance(each, dict) for each in listed):
        raise SkipSample(f"its {name} are not JSON objects")
    _valid(json.dumps(listed, ensure_ascii=False))
    return listed
