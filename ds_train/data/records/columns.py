"""The names under which a record holds its images and its text, each list in order of rank."""

from collections.abc import Collection
from typing import get_args

from ds_train.data.records.captions import DEFAULT_FIELDS
from ds_train.recipe.family_schema import Rating

IMAGES = ("images", "image", "image_path")
PATHS = ("image", "image_path", "path", "file_name")
"""Of a lone image."""
NAMES = ("image_path", "path", "image", "file_name")
"""Of a listed sample. They decide its place in the data order."""
MESSAGE_LISTS: tuple[str, ...] = ("messages", "conversations", "conversation")
QUESTIONS = ("question", "prompt", "instruction", "query", "problem")
PASSAGES = ("input", "context")
ANSWERS = ("answer", "completion", "response", "output")
CAPTIONS = tuple(field.removeprefix("json.") for field in DEFAULT_FIELDS if field != "txt")
PROMPT_LENGTHS = ("prompt_lengths", "prompt_length")
ANSWER_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
INSTRUCTIONS = ("edited_prompt_list", "instruction", "edit_prompt", "prompt")
OF_EDITS = ("src_img", "edited_img")
NAMED_IMAGES = ("image_list", "image_bytes", *OF_EDITS, "video")
SIDES = ("chosen", "rejected")
PREFERENCES = tuple(
    f"{side}{ending}" for side in SIDES for ending in ("", "_response", "_messages")
)
CONTINUES = "text_continues"
"""Whether a row's `text` goes on in another row, and so is followed by no end token."""
# Under these, at any depth, a number stands for a text.
OF_TEXT = frozenset(
    (*QUESTIONS, *PASSAGES, *ANSWERS, *MESSAGE_LISTS, "texts", "system", "history", "content")
) | {*PREFERENCES, "value", "text", "user", "human", "assistant", "gpt"}

_WHOLE_CONVERSATIONS = ("input_ids", "texts", *MESSAGE_LISTS)
# With one of these, a record teaches something even if it has no caption.
OF_TASKS = (*_WHOLE_CONVERSATIONS, *ANSWERS, "instruction_list", "record")
OF_CONVERSATIONS = (
    *(*IMAGES, *_WHOLE_CONVERSATIONS, *QUESTIONS, *PASSAGES, *ANSWERS, *CAPTIONS),
    *("system", "history", "labels", "attention_mask", *PROMPT_LENGTHS, *ANSWER_MASKS),
    *(f"{rating}_ratings" for rating in get_args(Rating)),
)


def rivals(mapped: Collection[str]) -> set[str]:
    """The columns that could be read in place of those that the user has chosen."""
    groups = [
        group for group in (QUESTIONS, ANSWERS, CAPTIONS) if not set(group).isdisjoint(mapped)
    ]
    if groups or not set(_WHOLE_CONVERSATIONS).isdisjoint(mapped):
        groups.append(_WHOLE_CONVERSATIONS)
    return {name for group in groups for name in group}
