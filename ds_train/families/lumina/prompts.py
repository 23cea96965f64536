"""The system prompts that the published model was trained with."""

_OPENING = "You are an assistant designed to generate "
SYSTEM_PROMPTS = {
    "align": _OPENING + "high-quality images with the highest degree of image-text alignment "
    "based on textual prompts.",
    "base": _OPENING + "high-quality images based on user prompts.",
    "real": _OPENING + "superior images with the superior degree of image-text alignment "
    "based on textual prompts or user prompts.",
    "aesthetics": _OPENING + "high-quality images with highest degree of aesthetics "
    "based on user prompts.",
    "4grid": _OPENING + "four high-quality images with highest degree of aesthetics "
    "arranged in 2x2 grids based on user prompts.",
}


def with_system_prompt(system_prompt: str, caption: str) -> str:
    """`system_prompt` is `none`, a name, or the sentence itself."""
    if system_prompt == "none":
        return caption
    return f"{SYSTEM_PROMPTS.get(system_prompt, system_prompt)} <Prompt Start> {caption}"


def training_text(system_prompt: str, field: str, caption: str) -> str:
    if system_prompt == "auto":
        system_prompt = "align" if field.endswith("super_high_quality_caption") else "base"
    return with_system_prompt(system_prompt, caption)
