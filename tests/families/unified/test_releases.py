"""Repositories and training checkpoints, with all the files that the publishers leave in them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from ds_train.errors import UserError
from ds_train.families.unified.convert import open_release
from ds_train.trainer.start.weights import open_init_from
from tests.commands.check.helpers import QUICK, checked
from tests.conftest import REFERENCE_DIR
from tests.families.unified.helpers import reference_tokenizer, save_in_flux_layout, small_vae
from tests.helpers import build_family, sample
from tests.text_helpers import source

WEIGHTS = load_file(REFERENCE_DIR / "bagel/ema.safetensors")
SIZES = [
    "encoders.vae.stride=2",
    "images={latents: {max_side: 16, min_side: 8}, vit: {max_side: 16, min_side: 8}}",
    "images.vit_condition={max_side: 12, min_side: 8}",
]


def read(weights):
    return {name: tensor.read() for name, tensor in weights.items()}


@pytest.fixture(scope="module")
def bagel(tmp_path_factory):
    folder = shutil.copytree(REFERENCE_DIR / "bagel", tmp_path_factory.mktemp("release") / "bagel")
    reference_tokenizer(folder, folder)
    vae = load_file(save_in_flux_layout(small_vae(16), folder / "ae.safetensors"))
    places = dict.fromkeys(WEIGHTS, "ema.safetensors") | dict.fromkeys(vae, "ae.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text('{\n  "name": ["BAGEL-7B-MoT"],\n}\n')
    return folder


@pytest.mark.parametrize("by_name", [False, True])
def test_bagels_repository_opens_as_it_is(tmp_path, hub, bagel, caplog, by_name):
    hub.push("seed/bagel", bagel)
    location = "seed/bagel" if by_name else bagel
    torch.testing.assert_close(read(open_release(str(location), False)), WEIGHTS, rtol=0, atol=0)
    sample(Path(location), ["w5"], None, tmp_path, None, [*SIZES, "sample.steps=1"])
    assert (tmp_path / "0000.png").exists() and "model of type" not in caplog.text


def test_check_compares_the_headers_and_downloads_no_weights(tmp_path, hub, bagel, shards):
    settings = ["model.init_from=seed/bagel", *SIZES, *QUICK, source(shards)]
    hub.push("seed/bagel", bagel)
    (line,) = checked(tmp_path, *settings, recipe="bagel/lora").weights
    assert "tensors from seed/bagel@" in line

    broken, name = shutil.copytree(bagel, tmp_path / "broken"), "connector.fc1.bias"
    save_file(WEIGHTS | {name: torch.zeros(3), "extra": torch.ones(1)}, broken / "ema.safetensors")
    hub.push("seed/bagel", broken)
    with pytest.raises(UserError, match=rf"{name}: \[3\] there") as error:
        checked(tmp_path, *settings, recipe="bagel/lora")
    assert "extra" in str(error.value)
    assert hub.downloaded and not any(name.endswith(".safetensors") for name in hub.downloaded)


def test_weights_in_one_folder_take_their_configs_from_another(tmp_path, bagel):
    shutil.copy(bagel / "ema.safetensors", tmp_path)
    alone = [f"model.init_from={tmp_path}", "data.sources=[builtin:scenes]", *SIZES]
    with pytest.raises(UserError, match=r"set model\.init_config"):
        build_family(*alone, recipe="bagel/lora")
    family = build_family(*alone, f"model.init_config={bagel}", recipe="bagel/lora")
    assert family.architecture.vae == f"{bagel}/ae.safetensors"
    assert torch.equal(open_init_from(family)["vae2llm.weight"].read(), WEIGHTS["vae2llm.weight"])


def test_the_slices_that_each_fsdp_rank_saved_are_joined(tmp_path):
    """A new norm's slices are equal, and a tensor may have fewer rows than there are ranks."""
    sliced = WEIGHTS | {"norm": torch.ones(6), "row": torch.rand(1, 4)}
    replicated = {"inv_freq": torch.rand(4)}
    for rank in range(3):
        parts = {name: [*each.chunk(3), each[:0], each[:0]][rank] for name, each in sliced.items()}
        save_file(parts | replicated, tmp_path / f"model.{rank + 1:05d}-of-00003.safetensors")
    found = read(open_release(str(tmp_path), False))
    torch.testing.assert_close(found, sliced | replicated, rtol=0, atol=0)
    (tmp_path / "model.00002-of-00003.safetensors").unlink()
    with pytest.raises(UserError, match="not one complete set"):
        open_release(str(tmp_path), False)
