import argparse

import pytest
import torch
from safetensors.torch import load_file, save_file

from ds_train.errors import UserError
from ds_train.families.lumina.architecture import Architecture
from ds_train.families.lumina.convert import open_published
from ds_train.families.lumina.model import NextDiT, PackIndex
from ds_train.nn.rows import patchify, unpatchify
from tests.helpers import ROOT

PUBLISHED = load_file(ROOT / "tests/reference/lumina/consolidated.00-of-01.safetensors")
USED = {name: value for name, value in PUBLISHED.items() if name != "norm_final.weight"}


def read(path, ema=False):
    return {name: tensor.read() for name, tensor in open_published(str(path), ema).items()}


def test_raw_and_ema_pth_files(tmp_path):
    averaged = {name: value.bfloat16() for name, value in USED.items()}
    torch.save(PUBLISHED, tmp_path / "consolidated.00-of-01.pth")
    with pytest.raises(UserError, match="has no EMA weights"):
        read(tmp_path, ema=True)
    torch.save(averaged, tmp_path / "consolidated_ema.00-of-01.pth")
    torch.testing.assert_close(read(tmp_path), USED, rtol=0, atol=0)
    torch.testing.assert_close(read(tmp_path, True), averaged, rtol=0, atol=0, check_dtype=False)


def test_a_single_file_with_prefixed_names(tmp_path):
    prefixed = {f"model.diffusion_model.{name}": value for name, value in PUBLISHED.items()}
    save_file(prefixed, tmp_path / "lumina.safetensors")
    torch.testing.assert_close(read(tmp_path / "lumina.safetensors"), USED, rtol=0, atol=0)


def test_a_pickle_of_objects_is_refused(tmp_path):
    torch.save({"args": argparse.Namespace()}, tmp_path / "model.pth")
    with pytest.raises(UserError, match="not safe to load"):
        read(tmp_path / "model.pth")


@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
def test_a_diffusers_pipeline_folder_gives_the_same_function(tmp_path, shard_size):
    from diffusers import Lumina2Transformer2DModel

    torch.manual_seed(0)
    stock = Lumina2Transformer2DModel(
        in_channels=4,
        hidden_size=24,
        num_layers=2,
        num_refiner_layers=1,
        num_attention_heads=2,
        num_kv_heads=1,
        multiple_of=16,
        axes_dim_rope=(4, 4, 4),
        cap_feat_dim=10,
    )
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    stock.save_pretrained(tmp_path / "transformer", max_shard_size=shard_size)
    ours = NextDiT(Architecture(24, 2, 2, 1, (4, 4, 4), 1, ffn_multiple=16), 4, 10)
    ours.load_state_dict(read(tmp_path))

    latents, t, text = torch.randn(1, 4, 6, 8), torch.tensor([0.3]), torch.randn(1, 5, 10)
    velocity = ours(patchify(latents, 2), t, text[0], PackIndex.of([5], [0], [(3, 4)]))
    expected = stock(latents, t, text, torch.ones(1, 5, dtype=torch.bool)).sample
    torch.testing.assert_close(unpatchify(velocity, 2, 3, 4), expected, atol=1e-4, rtol=0)
