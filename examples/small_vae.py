"""Trains a very small AutoencoderKL on a folder's images, in about a minute on a CPU.

python examples/small_vae.py IMAGES OUT
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKL
from PIL import Image, ImageOps
from rich.progress import track

SIDE, BATCH_SIZE = 32, 16


def read_images(folder: Path) -> torch.Tensor:
    """[images, 3, side, side] in [-1, 1], with transparency laid on white."""
    files = [f for f in sorted(folder.rglob("*")) if f.suffix.lower() in (".png", ".jpg", ".jpeg")]
    if not files:
        raise SystemExit(f"{folder} has no PNG or JPEG images.")
    images = []
    for file in files[:2000]:
        image = ImageOps.fit(Image.open(file).convert("RGBA"), (SIDE, SIDE))
        white = Image.new("RGBA", image.size, "white")
        images.append(np.array(Image.alpha_composite(white, image).convert("RGB")))
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1


def train(images: torch.Tensor, steps: int) -> AutoencoderKL:
    torch.manual_seed(0)
    vae = AutoencoderKL(  # four blocks give the stride of 8 that Lumina2Pipeline assumes
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[8, 16, 32, 32],
        norm_num_groups=1,
        latent_channels=8,
        mid_block_add_attention=False,
    )
    optimizer = torch.optim.Adam(vae.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, steps)
    for _ in track(range(steps), "Training the VAE"):
        batch = images[torch.randint(len(images), [BATCH_SIZE])]
        posterior = vae.encode(batch).latent_dist
        error = (vae.decode(posterior.sample()).sample - batch).square().mean()
        (error + 1e-6 * posterior.kl().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        latents = vae.encode(images[:500]).latent_dist.mean
    vae.register_to_config(
        shift_factor=latents.mean().item(), scaling_factor=1 / latents.std().item()
    )
    return vae


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=600)
    arguments = parser.parse_args()
    if arguments.out.exists():
        parser.error(f"{arguments.out} exists. Name a new folder.")
    train(read_images(arguments.images), arguments.steps).save_pretrained(arguments.out)
