"""A Lumina sample on the page of `ds-train check`: its crop and its caption."""

from PIL import Image

from ds_train.data.records.captions import find_captions
from ds_train.families.lumina.data import Example
from ds_train.families.lumina.recipe import LuminaRecipe, training_text
from ds_train.families.lumina.text_encoder import PretrainedEncoder, TextEncoder
from ds_train.family import Sample, Shown


def show_example(
    recipe: LuminaRecipe, encoder: TextEncoder, sample: Sample, example: Example
) -> list[Shown]:
    note = f"{1 - example.views[0].t:.0%} noise"
    if example.image.is_floating_point():
        size = "x".join(map(str, example.image.shape))
        crop = Shown("", note=f"cached latents, {size}, {note}")
    else:
        crop = Shown(Image.fromarray(example.image.numpy()), has_loss=True, note=note)
    return [crop, _caption(recipe, encoder, sample, example)]


def _caption(recipe: LuminaRecipe, encoder: TextEncoder, sample: Sample, example: Example) -> Shown:
    field, captions = find_captions(sample.files, recipe.captions.fields)
    texts = (training_text(recipe.captions.system_prompt, field, each) for each in captions)
    text = next((text for text in texts if encoder.tokenize(text) == example.text), None)
    if not text:
        return Shown("", note="caption dropped" if text is None else "blank caption")
    if len(example.text) < (limit := recipe.encoders.text.max_tokens):
        return Shown(text)
    if isinstance(encoder, PretrainedEncoder):
        text = encoder.tokenizer.decode(example.text, skip_special_tokens=True)
    return Shown(text, note=f"cut at {limit:,} tokens")
