"""Splits a preference pair into two ordinary samples, which make the same random choices."""

import os
import re
from collections.abc import Mapping
from typing import Any

from ds_train.data.records import columns
from ds_train.data.records.columns import SIDES
from ds_train.data.records.conversations import are_messages
from ds_train.data.records.images import checked_image, is_image, ranked_images
from ds_train.data.records.messages import role_of
from ds_train.data.records.normalize import as_json
from ds_train.data.records.pairs import AFTER
from ds_train.data.records.parsing import Member, parse_record, unpacked, without_missing
from ds_train.data.samples import Sample, Visit
from ds_train.errors import FilteredOut, SkipSample
from ds_train.recipe.data_schema import MASK

Record = dict[str, Any]
_PROMPTS = (*columns.MESSAGE_LISTS, *columns.QUESTIONS, *columns.PASSAGES, "history")
# Read in place of an answer, these would make the two sides one.
_OUTRANKING = (*columns.PREFERENCES, *columns.ANSWERS, "input_ids", "texts", "reasoning_content")
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")  # of Anthropic's HH data


def is_pair(sample: Sample) -> bool:
    return bool(ranked_images(sample.visit.members)) or None not in _answers(_record(sample))


def visits_of_sides(visit: Visit, max_pixels: int) -> list[Visit]:
    """The chosen one, and the rejected one. Both images pass for the chosen one's size, which puts
    them in one bucket."""
    if not (fields := ranked_images(visit.members)):
        return [visit, visit]
    chosen, _ = (visit.members[checked_image(each, visit.members, max_pixels)] for each in fields)
    size = {"width": chosen.width, "height": chosen.height}
    members = {**visit.members, fields[1]: visit.members[fields[1]]._replace(**size)}
    return [visit._replace(members=_with_one_image(members, members, field)) for field in fields]


def sides(sample: Sample, max_pixels: int) -> list[Sample]:
    """The chosen one, and the rejected one."""
    record, members = _record(sample), sample.visit.members
    if fields := ranked_images(members):
        if len({members[field][1:] for field in fields}) == 1:
            raise FilteredOut("its chosen and its rejected image are the same")
        files = [_with_one_image(sample.files, members, field) for field in fields]
    elif None not in (answers := _answers(record)):
        files = [{**sample.files, "json": as_json(r)} for r in _records_of_sides(record, answers)]
    else:
        found = ", ".join([*record, *(field for field in members if field != "json")])
        raise SkipSample(
            f"it lacks a 'chosen' or a 'rejected', which preference tuning needs (it has {found}; "
            "a table's can be renamed with the source's 'columns')"
        )
    return [*map(Sample, visits_of_sides(sample.visit, max_pixels), files)]


def _record(sample: Sample) -> Record:
    return without_missing(parse_record(sample.files["json"])) if "json" in sample.files else {}


def _with_one_image(
    by_field: Mapping[str, Any], members: Mapping[str, Member], kept: str
) -> Record:
    """It becomes the sample's main image or, beside another, the result of an edit."""
    images = [each for each in members if is_image(each) and not each.startswith(f"{MASK}.")]
    extension = kept.rpartition(".")[2]
    name = f"{AFTER}.{extension}" if len(images) > len(SIDES) else extension
    dropped = {*ranked_images(members)} - {kept}
    return {name if f == kept else f: value for f, value in by_field.items() if f not in dropped}


def _answers(record: Record) -> list[Any]:
    """Each is a text, a list of messages, or None."""
    # A column of true and false, or an empty cell, holds no answer.
    keys = [k for k in columns.PREFERENCES if record.get(k, "") != ""]
    keys = [k for k in keys if not isinstance(record[k], bool)]
    chosen, rejected = (next((record[k] for k in keys if k.startswith(s)), None) for s in SIDES)
    if chosen is None and rejected is not None:  # ms-swift keeps the usual place for it
        listed = _listed(next((record[k] for k in columns.MESSAGE_LISTS if k in record), None))
        chosen = next((record[key] for key in columns.ANSWERS if key in record), None)
        if chosen is None and listed and role_of(listed[-1]) == "assistant":
            chosen = listed if "rejected_messages" in record else listed[-1:]
    return [_listed(answer) or answer for answer in (chosen, rejected)]


def _listed(value: Any) -> list[Record] | None:
    if isinstance(value, str) and (first := _SPEAKER.match(value)) and first[1] == "Human":
        _, *parts = _SPEAKER.split(value)
        return [{"role": r, "content": c} for r, c in zip(parts[::2], parts[1::2], strict=True)]
    items = unpacked(value)
    items = [items] if isinstance(items, dict) else items
    return items if are_messages(items) and all(isinstance(i, dict) for i in items) else None


def _records_of_sides(record: Record, answers: list[Any]) -> list[Record]:
    if answers[0] == answers[1]:
        raise FilteredOut("its chosen and its rejected answer are the same")
    rest = {key: value for key, value in record.items() if key not in _OUTRANKING}
    whole = [a for a in answers if isinstance(a, list) and role_of(a[0]) in ("system", "user")]
    if whole:  # they bring their own prompt
        prompt = _shared_prompt(whole)
        answers = [each[len(prompt) :] if each in whole else each for each in answers]
        rest = {k: v for k, v in rest.items() if k not in _PROMPTS} | {"messages": prompt}
    for key in rest.keys() & columns.MESSAGE_LISTS:
        if (listed := _listed(rest[key])) and role_of(listed[-1]) == "assistant":
            rest[key] = listed[:-1]  # a copy of one side
    return [rest | {"answer": answer} for answer in answers]


def _shared_prompt(conversations: list[list[Record]]) -> list[Record]:
    """Up to the answer at which they part."""
    shared = os.path.commonprefix(
        [[as_json(without_missing(m)) for m in c[:-1]] for c in conversations]
    )
    if not shared or any(role_of(each[len(shared)]) != "assistant" for each in conversations):
        raise SkipSample("its chosen and its rejected conversation do not answer the same prompt")
    return conversations[0][: len(shared)]
