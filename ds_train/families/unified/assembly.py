"""Works out a run's model from its recipe and its files, and refuses what does not fit."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ds_train.data.records.tokenizers import Tokenizer, open_tokenizer
from ds_train.errors import UserError
from ds_train.families import backbones
from ds_train.families.unified import convert
from ds_train.families.unified.data.encoders import teacher_width
from ds_train.families.unified.data.planning import Sizers
from ds_train.families.unified.data.sizing import Sizer
from ds_train.families.unified.data.vocabulary import Vocabulary
from ds_train.families.unified.model.architecture import Architecture, from_recipe
from ds_train.families.unified.model.network import Branches
from ds_train.families.unified.recipe import UnifiedRecipe
from ds_train.recipe.family_schema import BUILTIN_TOKENIZER


def describe(
    recipe: UnifiedRecipe,
    folder: Path | None,
    make_vocabulary: Callable[[Tokenizer], Vocabulary],
    adds_tokens: bool,
) -> tuple[Architecture, Vocabulary]:
    """`folder` holds a checkpoint's own files."""
    model = recipe.model
    if folder:
        values, tokenizer = backbones.load_model_files(folder)
        architecture = Architecture.from_json(values).agreeing_with(model)
    else:
        if model.init_from:
            architecture = convert.read_architecture(model, model.init_from).agreeing_with(model)
        else:
            architecture = from_recipe(model)
        own = model.init_from and (model.init_config or model.init_from)
        location = model.tokenizer or own or model.language.path or BUILTIN_TOKENIZER
        tokenizer = open_tokenizer("model.tokenizer", location)
    language = architecture.language
    vocabulary = make_vocabulary(tokenizer)
    vocabulary.max_tokens = recipe.chat.max_tokens
    size = vocabulary.added.start if adds_tokens else vocabulary.size
    if model.init_from and not folder and size > language.vocab_size:
        raise UserError(
            f"model.tokenizer has {size:,} tokens, but {model.init_from} has rows for "
            f"{language.vocab_size:,}. Name the tokenizer that it was trained with."
        )
    language.vocab_size = max(language.vocab_size, vocabulary.size)
    if recipe.encoders.vae and recipe.encoders.vae.path:
        architecture = replace(architecture, vae=recipe.encoders.vae.path)
    return architecture, vocabulary


def branches(recipe: UnifiedRecipe, architecture: Architecture, is_training: bool) -> Branches:
    channels = recipe.encoders.vae.channels if recipe.encoders.vae else 3
    plain = Branches(
        recipe.model.understanding,
        channels * architecture.latent_patch**2 if recipe.model.generation else 0,
        cuts_understanding="understanding" in recipe.optimizer.freeze,
    )
    if not is_training:  # REPA's head is not needed, and the weights decide about REG
        return replace(plain, reg_width=architecture.reg_width)
    if (alignment := recipe.alignment_settings()) is None:
        return plain
    if (alignment.layer or 0) > (depth := architecture.language.num_hidden_layers):
        raise UserError(f"alignment.layer must be one of the model's {depth}, counted from 1.")
    width = teacher_width(alignment.teacher)
    return replace(
        plain,
        repa_width=width if alignment.repa_weight else 0,
        repa_layer=alignment.layer,
        reg_width=width if alignment.reg_weight else 0,
    )


def sizers(recipe: UnifiedRecipe, architecture: Architecture) -> Sizers:
    images, model, patch = recipe.images, recipe.model, architecture.vision.patch_size
    stride = recipe.encoders.vae.stride if recipe.encoders.vae else 1
    latents = Sizer("images.latents", images.latents, stride * architecture.latent_patch)
    vit = Sizer("images.vit", images.vit, patch)
    condition = Sizer("images.vit_condition", images.vit_condition, patch)
    is_limited = not architecture.interpolate_positions
    if model.generation:
        latents.check(architecture.latent_grid if is_limited else None, "model.latents.grid")
    for sizer, is_used in ((vit, True), (condition, model.generation)):
        if model.understanding and is_used:
            sizer.check(architecture.vit_grid if is_limited else None, "model.vision.grid")
    return Sizers(latents, vit, condition)
