"""A Lumina sample on the page of `ds-train check`: its crop, its mask and its caption."""

from PIL import Image

from ds_train.data.augmentation.images import is_flipped
from ds_train.families.lumina.data import BatchMaker, Example
from ds_train.families.lumina.recipe import training_text
from ds_train.families.lumina.text_encoder import PretrainedEncoder, TextEncoder
from ds_train.families.preview import shown_mask
from ds_train.family import Sample, Shown


def show_example(
    batches: BatchMaker, encoder: TextEncoder, sample: Sample, example: Example
) -> list[Shown]:
    notes = [f"{1 - example.views[0].t:.0%} noise"]
    if is_flipped(sample.visit):
        notes.append("flipped")
    if sample.visit.settings.random_crop:
        notes.append("random crop")
    if example.image.is_floating_point():
        size = "x".join(map(str, example.image.shape))
        crop = Shown("", note=", ".join(["cached latents", size, *notes]))
    else:
        crop = Shown(Image.fromarray(example.image.numpy()), has_loss=True, note=", ".join(notes))
    mask = [] if example.mask is None else [shown_mask(example.mask.numpy())]
    return [crop, *mask, *_caption(batches, encoder, sample, example)]


def _caption(
    batches: BatchMaker, encoder: TextEncoder, sample: Sample, example: Example
) -> list[Shown]:
    field, caption = batches.chosen_caption(sample, sample.visit.rng())
    if caption is None:
        return [Shown("", note="caption dropped")]
    opening = training_text(batches.recipe.captions.system_prompt, field, "")
    common = [Shown(opening, note="System prompt", is_common=True)] if opening else []
    if len(example.text) < (limit := batches.recipe.encoders.text.max_tokens):
        return [*common, Shown(caption, note="" if caption else "blank caption")]
    if isinstance(encoder, PretrainedEncoder):
        text = encoder.tokenizer.decode(example.text, skip_special_tokens=True)
        caption = text.strip().removeprefix(opening)
    return [*common, Shown(caption, note=f"cut at {limit:,} tokens")]
