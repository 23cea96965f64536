"""CLIPScore (Hessel et al., 2021): how well an image shows its prompt."""

from typing import Any

import torch
from PIL.Image import Image
from transformers import AutoConfig, AutoModel, AutoProcessor

from ds_train.checkpoint.pretrained import from_pretrained
from ds_train.errors import UserError

KEY = "validation.clip_model"
_TRUSTED = {"trust_remote_code": False}


def read_config(location: str) -> Any:
    config = from_pretrained(AutoConfig, KEY, location, **_TRUSTED)
    if config.model_type not in ("clip", "siglip", "siglip2"):
        raise UserError(f"{KEY}: {location} is not a CLIP or SigLIP model with both its towers.")
    return config


class ClipScore:
    def __init__(self, location: str, device: torch.device) -> None:
        config = read_config(location)
        self._length = config.text_config.max_position_embeddings
        self._is_siglip = config.model_type != "clip"
        self._processor = from_pretrained(AutoProcessor, KEY, location, **_TRUSTED)
        model = from_pretrained(AutoModel, KEY, location, dtype=torch.float32, **_TRUSTED)
        self._model, self._device = model.to(device).eval(), device

    @torch.no_grad()
    def __call__(self, text: str, image: Image) -> float:
        """100 times the cosine of their embeddings, and at least 0."""
        # SigLIP was trained on lower case, and pools the last place of a padded text.
        inputs = self._processor.tokenizer(
            text.lower() if self._is_siglip else text,
            padding="max_length",
            truncation=True,
            max_length=self._length,
            split_special_tokens=True,
            return_attention_mask=not self._is_siglip,
            return_tensors="pt",
        )
        inputs |= self._processor.image_processor(image, return_tensors="pt")
        outputs = self._model(**{name: value.to(self._device) for name, value in inputs.items()})
        cosine = torch.cosine_similarity(outputs.text_embeds, outputs.image_embeds)
        return 100 * max(cosine.item(), 0.0)
