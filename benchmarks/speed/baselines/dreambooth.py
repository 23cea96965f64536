"""What diffusers' DreamBooth script for Lumina does by default:
python -m benchmarks.speed.baselines.dreambooth RECIPE FOLDER RANK

Images with captions of their own are trained as under the script's --caption_column.
The recipe gives the weights, the images, the captions, the sizes and the precision. All else is the
script's, so this loop shares neither our loader nor the other baselines' optimizer.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, Lumina2Transformer2DModel
from peft import LoraConfig
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer

from benchmarks.speed.baselines.loop import DEVICE, Log, set_up
from ds_train.distributed.devices import DTYPES
from ds_train.families.lumina.recipe import with_system_prompt

BATCH_SIZE = 4
TARGETS = ["to_q", "to_k", "to_v", "to_out.0"]


def read_image(file: Path, side: int) -> Tensor:
    """[3, side, side] in [-1, 1]. The images are square, so there is nothing to crop."""
    with Image.open(file) as image:
        pixels = np.array(image.convert("RGB").resize((side, side), Image.Resampling.LANCZOS))
    return (torch.from_numpy(pixels).permute(2, 0, 1) / 127.5 - 1).contiguous()


class PromptEncoder:
    def __init__(self, settings: Any, dtype: torch.dtype) -> None:
        self.max_tokens, self.tokenizer = (
            settings.max_tokens,
            AutoTokenizer.from_pretrained(settings.path),
        )
        # The script has it in bf16, for which a CPU has no fast matmul.
        self.gemma = AutoModel.from_pretrained(settings.path, dtype=dtype).to(DEVICE)

    def __call__(self, captions: Sequence[str]) -> tuple[Tensor, Tensor]:
        """The features and their mask, as diffusers' pipeline makes them."""
        self._encode([""] * len(captions))  # the negative prompts, which the script then drops
        return self._encode([with_system_prompt("real", each) for each in captions])

    @torch.no_grad()
    def _encode(self, texts: list[str]) -> tuple[Tensor, Tensor]:
        tokens = self.tokenizer(
            texts,
            padding="max_length",
            padding_side="right",
            max_length=self.max_tokens,
            truncation=True,
            return_tensors="pt",
        ).to(DEVICE)
        states = self.gemma(tokens.input_ids, tokens.attention_mask, output_hidden_states=True)
        return states.hidden_states[-2], tokens.attention_mask


def main() -> None:
    recipe_file, folder, rank = sys.argv[1:]
    recipe = set_up(recipe_file)
    dtype, source = DTYPES[recipe.train.precision], Path(recipe.data.sources[0].path)
    side, files = recipe.data.resolutions[0].size, sorted(source.glob("*.jpg"))
    samples = [(read_image(file, side), file.with_suffix(".txt").read_text()) for file in files]
    encode = PromptEncoder(recipe.encoders.text, dtype)
    if len(distinct := {caption for _, caption in samples}) == 1:  # an instance prompt
        once = encode([*distinct])

        def encode(captions: Sequence[str]) -> tuple[Tensor, Tensor]:
            return once[0].repeat(len(captions), 1, 1), once[1].repeat(len(captions), 1)

    # The script keeps the VAE in fp32 at every precision.
    vae = AutoencoderKL.from_pretrained(recipe.encoders.vae.path).requires_grad_(False).to(DEVICE)
    model = Lumina2Transformer2DModel.from_pretrained(recipe.model.init_from, torch_dtype=dtype)
    model.requires_grad_(False).to(DEVICE).train()
    model.add_adapter(
        LoraConfig(
            r=int(rank), lora_alpha=int(rank), target_modules=TARGETS, init_lora_weights="gaussian"
        )
    )
    adapters = [each for each in model.parameters() if each.requires_grad]
    optimizer, log = torch.optim.AdamW(adapters, lr=1e-4, weight_decay=1e-4), Log(folder)

    def loss_of(pixels: Tensor, captions: Sequence[str]) -> Tensor:
        features, mask = encode(captions)
        sampled = vae.encode(pixels.to(DEVICE)).latent_dist.sample()
        latents = ((sampled - vae.config.shift_factor) * vae.config.scaling_factor).to(dtype)
        noise, t = torch.randn_like(latents), torch.rand(len(latents), device=DEVICE)
        noisy = torch.lerp(noise, latents, t.to(dtype)[:, None, None, None])
        with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
            velocity = model(noisy, t, features, mask).sample
        return F.mse_loss(velocity.float(), (latents - noise).float())

    while True:
        for pixels, captions in DataLoader(samples, BATCH_SIZE, shuffle=True):
            (loss := loss_of(pixels, captions)).backward()
            norm = torch.nn.utils.clip_grad_norm_(adapters, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            log.add_step(len(pixels), 0, loss, norm)


if __name__ == "__main__":
    main()
