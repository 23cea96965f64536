"""The files beside an exported nanoVLM's weights: its config, tokenizer and preprocessing."""

from dataclasses import asdict

from ds_train.export.folder import Folder
from ds_train.families.backbones import values_of
from ds_train.families.nanovlm.architecture import GLOBAL_VIEW, GRID_TOKENS, PLACEHOLDER
from ds_train.families.nanovlm.family import NanoVlm
from ds_train.families.nanovlm.published import (
    JOINING_PARTS,
    LANGUAGE_KEYS,
    PROCESSOR_FILE,
    VISION_KEYS,
)


def write_nanovlm(family: NanoVlm, out: Folder) -> None:
    architecture, tokenizer, format = (
        family.architecture,
        family.chat.tokenizer,
        family.batches.format,
    )
    vision, language = architecture.vision, architecture.language
    names = {"image_token": PLACEHOLDER, "global_image_token": GLOBAL_VIEW}
    names |= {f"r{n // 8 + 1}c{n % 8 + 1}": token for n, token in enumerate(GRID_TOKENS)}
    extra = {name: token for name, token in names.items() if token in tokenizer.get_added_vocab()}
    config = {theirs: getattr(vision, ours) for ours, theirs in VISION_KEYS.items()}
    config |= {theirs: getattr(language, ours) for ours, theirs in LANGUAGE_KEYS.items()}
    config |= {
        "vit_cls_flag": False,
        "lm_attn_scaling": 1.0,
        "lm_re_base": language.rope_parameters["rope_theta"],
        "lm_base_vocab_size": language.vocab_size - len(extra),
        "lm_max_length": family.recipe.chat.max_tokens,
        "lm_use_tokens": False,
        "lm_tokenizer": out.location,
        "lm_chat_template": tokenizer.chat_template,
        "extra_token_amount": len(extra),
        "vlm_extra_tokens": extra,
        "vlm_load_backbone_weights": False,
        "mp_pixel_shuffle_factor": architecture.pixel_shuffle,
        "mp_image_token_length": architecture.tile_tokens,
        "max_img_size": format.max_side,
        "resize_to_max_side_len": format.enlarge,
    }
    out.json("config.json", config)
    # nanoVLM's code ends an answer at this token alone, and a base model's is not its template's.
    tokenizer.eos_token_id = family.batches.closing_id
    out.tokenizer(tokenizer)
    out.notes.append("config.json names this export as lm_tokenizer. Change that if you move it.")


def write_idefics3(family: NanoVlm, out: Folder) -> None:
    architecture, tokenizer, batches = family.architecture, family.chat.tokenizer, family.batches
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    padding = {"pad_token_id": tokenizer.pad_token_id}
    config = {
        "model_type": "idefics3",
        "architectures": ["Idefics3ForConditionalGeneration"],
        "dtype": out.dtype_name,
        "vision_config": values_of(architecture.vision) | {"model_type": "idefics3_vision"},
        "text_config": values_of(architecture.language),
        "scale_factor": architecture.pixel_shuffle,
        "image_token_id": batches.placeholder_id,
        "tie_word_embeddings": architecture.language.tie_word_embeddings,
    }
    out.json("config.json", config | padding)
    # Rows past the tokenizer's last are padding, and never to be chosen.
    unused = list(range(len(tokenizer), architecture.language.vocab_size))
    generation = {"eos_token_id": sorted(batches.end_ids), "suppress_tokens": unused or None}
    out.json("generation_config.json", generation | padding)
    if architecture.format == "smolvlm":
        _write_stock_processor(family, out)
    else:
        _write_own_processor(family, out)
    out.tokenizer(tokenizer)


def _write_stock_processor(family: NanoVlm, out: Folder) -> None:
    (low, high), format = family.architecture.pixel_range, family.batches.format
    processor = {"processor_class": "Idefics3Processor"}
    images = {
        "image_processor_type": "Idefics3ImageProcessor",
        "image_mean": [-low / (high - low)] * 3,
        "image_std": [1 / (high - low)] * 3,
        "size": {"longest_edge": format.max_side},
        "max_image_size": {"longest_edge": format.tile_size},
    }
    out.json("preprocessor_config.json", processor | images)
    out.json("processor_config.json", processor | {"image_seq_len": family.batches.tile_tokens})
    if not format.enlarge and format.max_side > format.tile_size:
        out.notes.append("Its processor enlarges small pictures, which images.enlarge did not.")


def _write_own_processor(family: NanoVlm, out: Folder) -> None:
    tokenizer, name = family.chat.tokenizer, "NanoVlmProcessor"
    tokenizer.chat_template = JOINING_PARTS + tokenizer.chat_template
    config = asdict(family.batches.format) | {"tile_tokens": family.batches.tile_tokens}
    config |= {
        "processor_class": name,
        "auto_map": {"AutoProcessor": f"{PROCESSOR_FILE.stem}.{name}"},
    }
    out.json("processor_config.json", config)
    out.copy([PROCESSOR_FILE])
    out.notes.append(
        "No stock processor tiles as nanoVLM does, so it brings its own: "
        "give AutoProcessor trust_remote_code=True."
    )
