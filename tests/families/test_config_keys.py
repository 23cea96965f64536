"""A published config that asks for another function than ours is refused, by its key."""

import json
import shutil

import pytest

from ds_train.errors import UserError
from tests.commands.check.helpers import checked, refused
from tests.conftest import REFERENCE_DIR
from tests.helpers import build_family, export, sample
from tests.text_helpers import numbered_tokenizer


def changed(folder, family, file, values):
    release = shutil.copytree(REFERENCE_DIR / family, folder / "release")
    (release / file).write_text(json.dumps(json.loads((release / file).read_text()) | values))
    return release


@pytest.mark.parametrize(
    ("family", "file", "values"),
    [
        ("llada2", "config.json", {"expert_capacity": 48}),
        ("llada2", "config.json", {"score_function": "softmax"}),
        ("llada2", "config.json", {"norm_topk_prob": False}),
        ("llada2", "config.json", {"hidden_act": "gelu"}),
        ("llada2", "config.json", {"rope_scaling": {"rope_type": "yarn", "factor": 4}}),
        ("llada2", "config.json", {"quantization_config": {"bits": 4}}),
        ("nanovlm", "config.json", {"vit_cls_flag": True}),
        ("nanovlm", "config.json", {"lm_logit_cap": 30}),
        ("bagel", "llm_config.json", {"use_mrope": True}),
        ("bagel", "vit_config.json", {"num_registers": 4}),
        ("llada_o", "llm_config.json", {"alibi": True}),
        ("lumina", "model_args.json", {"z_image_modulation": True}),
    ],
)
def test_a_key_that_changes_the_function_is_named(tmp_path, family, file, values):
    release, (key,) = changed(tmp_path, family, file, values), values
    with pytest.raises(UserError, match=f"(?s)the {file} of .*  {key}: "):
        export(release, tmp_path / "out")


@pytest.mark.timeout(200)
def test_every_command_refuses_it_unless_the_recipe_vouches_for_it(tmp_path):
    release = changed(tmp_path, "llada2", "config.json", {"expert_capacity": 48})
    numbered_tokenizer(release, 20, eos_token=("<end>", 3), mask_token=("<mask>", 4))
    start = f"model.init_from={release}"
    assert "expert_capacity" in refused(tmp_path / "run", start, recipe="llada2/mini")
    with pytest.raises(UserError, match="expert_capacity"):
        checked(tmp_path / "run", start, recipe="llada2/mini")
    with pytest.raises(UserError, match="expert_capacity"):
        sample(release, ["w5"], None, tmp_path / "out", None, [])
    vouched = ["model.ignore_config_keys=[expert_capacity]", "chat.max_tokens=64"]
    family = build_family(start, *vouched, recipe="llada2/mini")
    assert family.diffusion.mask_id == 4


def test_what_libraries_write_into_any_config_is_accepted(tmp_path):
    noise = {"_name_or_path": "a", "transformers_version": "4.52.3", "output_dropout": 0.0}
    release = changed(tmp_path, "llada2", "config.json", noise | {"a_later_key": None})
    assert (export(release, tmp_path / "out") / "model.safetensors").exists()
