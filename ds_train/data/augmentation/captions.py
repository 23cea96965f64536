"""A caption as it is trained: with its trigger word, and its tags shuffled or dropped."""

import re

from ds_train.data.samples import Use, Visit, generator_for
from ds_train.recipe.data_schema import ImageSource

_IN_A_WORD = "[0-9A-Za-z_]"  # scripts without spaces have no boundaries to look for


def has_trigger(caption: str, trigger: str) -> bool:
    return bool(re.search(f"(?<!{_IN_A_WORD}){re.escape(trigger)}(?!{_IN_A_WORD})", caption))


def completed_caption(caption: str, source: ImageSource) -> str:
    """With all that is the same at every visit."""
    caption = " ".join(filter(None, [source.caption_prefix, caption, source.caption_suffix]))
    trigger = (source.trigger or "").strip(", ")
    if not trigger or has_trigger(caption, trigger):
        return caption
    return f"{trigger}, {caption}" if caption else trigger


def varied_caption(completed: str, visit: Visit) -> str:
    source: ImageSource = visit.settings
    if not source.varies_captions:
        return completed
    tags, of_trigger = _tags(completed), _tags(source.trigger or "")
    is_led = tags[: len(of_trigger)] == of_trigger
    num_kept = max(source.keep_tags, len(of_trigger) if is_led else 0)
    rng, free = generator_for(Use.TAGS, visit.entropy), tags[num_kept:]
    order = rng.permutation(len(free)) if source.shuffle_tags else range(len(free))
    shown = [
        tag
        for tag in (free[number] for number in order)
        if rng.random() >= source.tag_dropout or any(has_trigger(tag, t) for t in of_trigger)
    ]
    return ", ".join(tags[:num_kept] + shown)


def dropout_rate(visit: Visit, of_recipe: float) -> float:
    own = visit.settings.caption_dropout
    return of_recipe if own is None else own


def _tags(caption: str) -> list[str]:
    return list(filter(None, map(str.strip, caption.split(","))))
