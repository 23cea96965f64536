"""Renders messages with a model's chat template, and finds where each answer lies in the text.

Few templates mark their answers, so those are found by rendering again with a probe in their place.
Probes and escapes are lone surrogates, which no valid message holds.
"""

import json
import re
from collections.abc import Callable, Sequence
from datetime import date
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from ds_train.data.records.messages import IMAGE, Message
from ds_train.data.records.tokenizers import Tokenizer
from ds_train.errors import SkipSample, UserError, first_line

_PROBE, _OTHER_PROBE, _FIRST_ESCAPE = "\udfff", "\udffe", 0xD800
_ESCAPED = re.compile("[\ud800-\udfff]")
_QUESTION, _ANSWER = Message("user", _OTHER_PROBE), Message("assistant", _PROBE)
_THINKING = re.compile(r"think|thought")
# Some templates state today's date, which would make a run depend on the day that it resumes.
# transformers passes no function of ours to a template, so a macro stands in for its own.
_DATE = {f"%{code}": date(2025, 1, 1).strftime(f"%{code}") for code in "YymdbBaAjHIMSpF"} | {
    "%-d": "1"
}
_FIXED_DATE = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f".replace('{code}', '{text}')" for code, text in _DATE.items())
    + " }}{% endmacro %}\n"
)
Render = Callable[[Sequence[Message], bool], str]  # the flag: open an answer after the messages


class Rendered(NamedTuple):
    text: str
    typed: list[int]
    """Where somebody has typed the name of a control token, which is to stay text."""
    answers: Sequence[tuple[int, int]] = ()


class _Endings(NamedTuple):
    tail: str
    """All that follows the last answer."""
    last: str
    """As much of that as ends it: its first control token, and a line break."""
    earlier: str
    """What ends any other answer."""


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    def prompt(self, messages: Sequence[Message], images: Sequence[str] | None = None) -> Rendered:
        """`images` replace the `IMAGE` marks in the user's messages. With None, those are text."""
        escaped = [self._escaped_message(each, images is not None) for each in messages]
        text = self._renderer(tools := escaped[-1].tools, images)(escaped, True)
        if tools and text == self._renderer((), images)(escaped, True):
            raise SkipSample("the chat template leaves out its tools")
        for number, message in enumerate(escaped):
            other = [*escaped[:number], message._replace(content=_PROBE), *escaped[number + 1 :]]
            is_shown = all(piece.strip() in text for piece in message.content.split(IMAGE))
            if not is_shown and text == self._renderer(tools, images)(other, True):
                raise SkipSample(f"the chat template leaves out its {message.role} message")
        return self._unescaped(text)

    def conversation(
        self, messages: Sequence[Message], images: Sequence[str] | None, targets: Sequence[int]
    ) -> Rendered:
        """An answer lies from after its header through its end token. The last message is one."""
        messages = [self._escaped_message(each, images is not None) for each in messages]
        render = self._renderer(messages[-1].tools, images)
        text = _whole(render, messages)
        self._check_nothing_is_lost(messages, images, text)
        answers = [self._span(render, messages, number, text) for number in targets]
        tail, last, _ = self._endings
        if text.endswith(tail):
            text = text.removesuffix(tail) + (
                last if last.strip() else self.tokenizer.eos_token or ""
            )
        answers[-1] = (answers[-1][0], len(text))
        return self._unescaped(text)._replace(answers=answers)

    @cached_property
    def control_tokens(self) -> dict[str, int]:
        """The special ones, and any other added token with which the template marks a turn."""
        turns = self._probed([_QUESTION, _ANSWER, _QUESTION, _ANSWER]) or ""
        return {
            token.content: number
            for number, token in self.tokenizer.added_tokens_decoder.items()
            if token.special
            or (
                token.content.strip()
                and token.content in turns
                and not _THINKING.search(token.content)
            )
        }

    @cached_property
    def closing_id(self) -> int | None:
        """The control token with which the template closes an answer, or else the end token."""
        found = self._control_pattern.search(self._endings.last)
        return self.control_tokens.get(found[0] if found else "", self.tokenizer.eos_token_id)

    def _span(
        self, render: Render, messages: list[Message], number: int, text: str
    ) -> tuple[int, int]:
        def probed(at: int, message: Message) -> str:
            return _whole(render, [*messages[:at], message, *messages[at + 1 :]])

        before = render(messages[:number], True)
        if text.startswith(before) and before != render(messages[:number], False):
            start = len(before)
        else:
            start = _shared_length(text, probed(number, _ANSWER))
        if number + 1 == len(messages):
            return start, len(text)
        tail, last, earlier = self._endings
        through = render(messages[: number + 1], False)
        if tail == last and last.strip() and text.startswith(through):
            return start, len(through)
        # The template words an earlier answer otherwise than the last.
        answer, following = messages[number : number + 2]
        other = probed(number, answer._replace(content=_PROBE, reasoning=""))
        stop = max(len(text) - _shared_length(text[::-1], other[::-1]), start)
        limit = _shared_length(text, probed(number + 1, following._replace(content=_PROBE)))
        if (found := text.find(earlier, stop, limit)) >= 0:
            return start, found + len(earlier)
        stop = _shared_length(text, through.removesuffix(tail.removeprefix(last)))
        if answer.tool_calls and start < stop <= limit:
            closing = self._control_pattern.search(last)
            has_ending = closing and text[:stop].rstrip().endswith(closing[0])
            marker = None if has_ending else self._control_pattern.match(text, stop)
            return start, marker.end() if marker else stop
        raise SkipSample("the chat template leaves the end of one of its answers unmarked")

    def _check_nothing_is_lost(
        self, messages: list[Message], images: Sequence[str] | None, text: str
    ) -> None:
        def check(name: str, number: int, **changes: Any) -> None:
            other = [
                *messages[:number],
                messages[number]._replace(**changes),
                *messages[number + 1 :],
            ]
            if _whole(self._renderer(other[-1].tools, images), other) == text:
                raise SkipSample(f"the chat template leaves out its {name}")

        for number, message in enumerate(messages):
            if not all(piece.strip() in text for piece in message.content.split(IMAGE)):
                check(f"{message.role} message", number, content=message.content + _PROBE)
            if calls := message.tool_calls:
                renamed = [c | {"function": c["function"] | {"name": _PROBE}} for c in calls]
                check("tool calls", number, tool_calls=tuple(renamed))
        # Templates leave out the reasoning of earlier turns on purpose.
        if messages[-1].reasoning:
            check("reasoning_content", len(messages) - 1, reasoning=_PROBE)
        if messages[-1].tools:
            check("tools", len(messages) - 1, tools=())

    def _renderer(self, tools: Sequence[dict[str, Any]], images: Sequence[str] | None) -> Render:
        as_parts = self._takes_parts

        def render(messages: Sequence[Message], open_answer: bool) -> str:
            try:
                text = self._applied(messages, open_answer, tools, as_parts)
            except Exception as error:  # a template is code, and may raise anything
                cause = _ESCAPED.sub("", first_line(error))
                raise SkipSample(f"the chat template refuses it: {cause}") from None
            if images is None:
                return text
            first, *others = text.split(IMAGE)
            return first + "".join(a + b for a, b in zip(images, others, strict=False))

        return render

    def _applied(
        self, messages: Sequence[Message], open_answer: bool, tools: Sequence[Any], as_parts: bool
    ) -> str:
        template = self.tokenizer.get_chat_template(tools=list(tools) or None)

        def applied(spell_arguments: bool) -> str:
            return self.tokenizer.apply_chat_template(
                [_as_dict(message, as_parts, spell_arguments) for message in messages],
                tools=list(tools) or None,
                add_generation_prompt=open_answer,
                tokenize=False,
                chat_template=_FIXED_DATE * ("strftime_now" in template) + template,
            )

        try:
            return applied(spell_arguments=False)
        except TypeError:  # some templates take a call's arguments as JSON text
            return applied(spell_arguments=True)

    def _probed(self, messages: Sequence[Message], as_parts: bool | None = None) -> str | None:
        try:
            text = self._applied(
                messages, False, (), self._takes_parts if as_parts is None else as_parts
            )
        except Exception:  # a template is code, and may raise anything
            return None
        return text if _PROBE in text and _OTHER_PROBE in text else None

    @cached_property
    def _takes_parts(self) -> bool:
        """Templates for images may read a message only as a list of parts. Those that also read
        plain text may space it otherwise, and the model has learned its images from parts."""
        with_image = [_QUESTION._replace(content=IMAGE + _OTHER_PROBE), _ANSWER]
        if (self._probed(with_image, as_parts=True) or "").count(IMAGE) == 1:
            return True
        for as_parts in (False, True):
            if self._probed([_QUESTION, _ANSWER], as_parts):
                return as_parts
        raise UserError(
            "model.tokenizer: its chat template cannot render a question and its answer. Name a "
            "tokenizer with another template."
        )

    @cached_property
    def _endings(self) -> _Endings:
        def cut(text: str) -> str | None:
            if not (found := self._control_pattern.search(text)):
                return None
            rest = text[found.end() :].removeprefix(self.tokenizer.eos_token or "")
            return text[: len(text) - len(rest.lstrip())]

        tail = (self._probed([_QUESTION, _ANSWER]) or "").rpartition(_PROBE)[2]
        turns = self._probed([_QUESTION, _ANSWER, _QUESTION, _ANSWER]) or ""
        between = turns.partition(_PROBE)[2].partition(_OTHER_PROBE)[0]
        shared = commonprefix([between, tail])
        earlier = cut(between) if not shared.strip() or cut(tail) else shared
        return _Endings(tail, cut(tail) or tail, earlier or shared)

    @cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        names = sorted({*self.control_tokens, IMAGE}, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, names)))

    @cached_property
    def _escapes(self) -> dict[str, str]:
        """For a name's first character. The text keeps its length, and so its offsets."""
        firsts = sorted({name[0] for name in (*self.control_tokens, IMAGE)})
        return {first: chr(_FIRST_ESCAPE + number) for number, first in enumerate(firsts)}

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control_pattern.sub(lambda m: self._escapes[m[0][0]] + m[0][1:], value)
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        return type(value)(map(self._escaped, value)) if isinstance(value, list | tuple) else value

    def _escaped_message(self, message: Message, has_marks: bool) -> Message:
        escaped = Message._make(map(self._escaped, message))._replace(role=message.role)
        if has_marks and message.role == "user":
            pieces = map(self._escaped, message.content.split(IMAGE))
            return escaped._replace(content=IMAGE.join(pieces))
        return escaped

    def _unescaped(self, text: str) -> Rendered:
        typed = [match.start() for match in _ESCAPED.finditer(text)]
        table = {ord(escape): first for first, escape in self._escapes.items()}
        return Rendered(text.translate(table) if typed else text, typed)


def _whole(render: Render, messages: Sequence[Message]) -> str:
    """Mistral's templates put the system message into an unanswered question, and nowhere else."""
    text, first = render(messages, False), messages[0]
    if first.role != "system" or first.content.strip() in text:
        return text
    without_system = render(messages[1:-1], True)
    if not text.startswith(without_system):
        return text
    return render(messages[:-1], True) + text.removeprefix(without_system)


def _shared_length(text: str, other: str) -> int:
    return len(commonprefix([text, other]))


def _as_dict(message: Message, as_parts: bool, spell_arguments: bool) -> dict[str, Any]:
    item: dict[str, Any] = {"role": message.role, "content": message.content, **dict(message.names)}
    if as_parts:
        item["content"] = []
        for number, piece in enumerate(message.content.split(IMAGE)):
            item["content"] += [{"type": "image"}] * (number > 0)
            item["content"] += [{"type": "text", "text": piece}] * bool(
                piece or not message.content
            )
    if message.reasoning:
        item |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), message.reasoning)
    if message.tool_calls:
        item["tool_calls"] = [_spelled(c) if spell_arguments else c for c in message.tool_calls]
    return item


def _spelled(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}
