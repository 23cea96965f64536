"""Starting from plain towers or from a release, and the published sizes."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from ds_train.errors import UserError
from ds_train.families import load_family, load_recipe
from ds_train.families.unified.data.encoders import Teacher
from ds_train.families.unified.data.segments import Text, VitImage
from ds_train.families.unified.model.experts import rotate_halves
from ds_train.nn.encoders.vae import Vae
from ds_train.recipe.family_schema import VaeSection
from ds_train.trainer.start.damage import saved_files
from tests.conftest import REFERENCE_DIR
from tests.families.unified.helpers import (
    SMALL,
    published_family,
    reference_tokenizer,
    save_in_flux_layout,
    small_family,
    small_teacher,
    small_vae,
    uncached_logits,
)
from tests.helpers import build_family, sample, train
from tests.text_helpers import CPU, numbered_tokenizer, starting_model

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def language_model(folder, kind, **settings):
    torch.manual_seed(0)
    sizes = {"intermediate_size": 24, "num_key_value_heads": 1, "vocab_size": 20, **SIZES}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **sizes, **settings)
    )
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3)
    model.save_pretrained(numbered_tokenizer(folder, 20))
    return model.eval()


def text_logits(family, model, ids):
    return uncached_logits(family, model, [Text(ids, "causal", np.arange(len(ids)))])


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("llama", {"tie_word_embeddings": True}), ("qwen2", {}), ("qwen3", {"head_dim": 4})],
)
def test_a_plain_language_model_keeps_its_logits_and_fills_both_experts(tmp_path, kind, settings):
    stock, ids = language_model(tmp_path, kind, **settings), np.array([3, 7, 1, 19, 4])
    family = small_family("bagel", f"model={{language: {tmp_path}, qk_norm: {kind == 'qwen3'}}}")
    logits = text_logits(family, model := starting_model(family), ids)
    torch.testing.assert_close(logits[:, :20], stock(torch.tensor(ids)[None]).logits[0])
    torch.testing.assert_close(logits[:, -1], logits[:, :20].mean(dim=1))  # a new token's
    state = model.state_dict()
    twins = [name for name in state if "_moe_gen" in name]
    assert len(twins) > 18
    assert all(torch.equal(state[name], state[name.replace("_moe_gen", "")]) for name in twins)


def test_markers_in_a_padded_table_get_the_mean_row_too(tmp_path):
    stock = language_model(tmp_path, "llama").model.embed_tokens.weight
    numbered_tokenizer(tmp_path, 14)
    family = small_family("bagel", f"model.language={tmp_path}")
    expected = torch.cat([stock[:14], stock[:14].mean(dim=0).expand(4, -1), stock[18:]])
    ours = starting_model(family).language_model.model.embed_tokens.weight
    torch.testing.assert_close(ours, expected)


@pytest.mark.timeout(200)
def test_a_run_starts_another_family_with_more_tokens_and_a_new_branch(tmp_path):
    short = [*SMALL, "train.steps=1", "data.sources=[{path: builtin:questions, limit: 9}]"]
    first = train(tmp_path, *short, "model.generation=false", recipe="bagel/tiny").tensors()
    start = [f"model.init_from={tmp_path}", "model.init_allow=['*vae*', 'time_*', 'latent_*']"]
    family = load_family(recipe := load_recipe("llada_o/tiny", start), saved_files(recipe))
    state, name = starting_model(family).state_dict(), "language_model.lm_head.weight"
    assert torch.equal(state[name][:-3], first[name])
    twin = "language_model.model.layers.1.mlp_moe_gen.up_proj.weight"
    assert torch.equal(state[twin], first[twin.replace("_moe_gen", "")])


@pytest.mark.parametrize("token", ["e", "<|endoftext|>"])
def test_a_mask_token_with_another_use_is_refused(token):
    with pytest.raises(UserError, match="has another use"):
        small_family("llada_o", f"model.mask_token={token}")


def test_new_norms_and_an_expert_that_is_not_copied_are_drawn(tmp_path):
    language_model(tmp_path, "llama")
    family = small_family("bagel", f"model={{language: {tmp_path}, copy_expert: false}}")
    attention = starting_model(family).language_model.model.layers[0].self_attn
    assert attention.q_norm.weight.eq(1).all() and attention.k_norm_moe_gen.weight.eq(1).all()
    assert attention.q_proj_moe_gen.weight.std() < 0.03 < attention.q_proj.weight.std()


def test_llada_in_its_own_layout(tmp_path):
    stock, ids = language_model(tmp_path, "llama", rope_theta=5e5), np.array([3, 7, 1])
    config = {"model_type": "llada", "d_model": 16, "n_layers": 2, "n_heads": 2, "n_kv_heads": 1}
    config |= {"mlp_hidden_size": 24, "embedding_size": 20, "rope_theta": 5e5, "rms_norm_eps": 1e-6}
    (tmp_path / "config.json").write_text(json.dumps(config))
    names = {
        **{
            "model.layers": "model.transformer.blocks",
            "model.embed_tokens": "model.transformer.wte",
        },
        **{"model.norm": "model.transformer.ln_f", "lm_head": "model.transformer.ff_out"},
        **{"self_attn.o_proj": "attn_out", "self_attn.": "", "input_layernorm": "attn_norm"},
        **{"post_attention_layernorm": "ff_norm", "mlp.gate_proj": "ff_proj"},
        **{"mlp.down_proj": "ff_out", "mlp.": ""},
    }
    pattern = re.compile("|".join(map(re.escape, names)))
    stored = {pattern.sub(lambda m: names[m[0]], k): v for k, v in stock.state_dict().items()}
    save_file(stored, tmp_path / "model.safetensors")
    family = small_family("llada_o", f"model={{language: {tmp_path}, qk_norm: false}}")
    logits = text_logits(family, starting_model(family), ids)
    torch.testing.assert_close(logits[:, :20], stock(torch.tensor(ids)[None]).logits[0])


def vit_features(family, model, pixels):
    batch, _ = family.prepare(family.collate([[VitImage(np.zeros(2, int), pixels)]]))
    return model.vit_model["vision_model"](batch.patches)


@pytest.mark.parametrize("grid", [4, 6])
def test_siglip_keeps_its_features_up_to_the_selected_layer(tmp_path, grid):
    torch.manual_seed(0)
    config = transformers.SiglipVisionConfig(
        **SIZES | {"num_hidden_layers": 3}, intermediate_size=8, image_size=24, patch_size=6
    )
    (stock := transformers.SiglipVisionModel(config).eval()).save_pretrained(tmp_path)
    family = small_family(
        "bagel", "model.vision=null", f"model.vision={{path: {tmp_path}, grid: {grid}}}"
    )
    pixels = np.random.default_rng(0).integers(256, size=(6 * grid, 6 * grid, 3), dtype=np.uint8)
    inputs = torch.from_numpy(pixels).permute(2, 0, 1)[None] / 127.5 - 1
    states = stock(inputs, interpolate_pos_encoding=True, output_hidden_states=True).hidden_states
    norm = next(module for name, module in stock.named_modules() if "post_layernorm" in name)
    ours = vit_features(family, starting_model(family), pixels)
    torch.testing.assert_close(ours, norm(states[-2])[0], rtol=1e-4, atol=1e-4)


def test_the_vit_rotates_half_of_each_head_by_row_and_half_by_column():
    family = small_family("bagel", "model.vision={rope: true, width: 16}")
    vit = family.build_model().vit_model["vision_model"]
    assert "position_embedding" not in vit.embeddings
    head = torch.arange(8.0)
    turned = rotate_halves(head.view(2, 4), *vit._rotation(torch.tensor([2 * 4 + 3]), head.dtype))
    angles = torch.tensor([[2, 0.02], [3, 0.03]])
    pairs = torch.complex(*head.view(2, 2, 2).unbind(1)) * torch.polar(torch.ones(2, 2), angles)
    torch.testing.assert_close(turned[0, 0], torch.cat([pairs.real, pairs.imag], dim=1))


def test_flux_autoencoder_file_equals_diffusers_and_draws_from_the_posterior(tmp_path):
    stock = small_vae()
    path = save_in_flux_layout(stock, tmp_path / "ae.safetensors")
    vae = Vae.load(VaeSection(path=str(path), channels=4, stride=2), CPU, torch.float32)
    pixels, noise = torch.rand(2, 3, 8, 12), torch.randn(2, 4, 4, 6)
    posterior = stock.encode(pixels).latent_dist
    drawn = posterior.mean + posterior.std * noise
    torch.testing.assert_close(latents := vae.encode(pixels, noise), 0.3611 * (drawn - 0.1159))
    torch.testing.assert_close(vae.decode(latents), stock.decode(drawn).sample, atol=1e-4, rtol=0)
    save_file({"weight": noise}, path)
    with pytest.raises(UserError, match="not in the layout"):
        Vae.load(VaeSection(path=str(path)), CPU, torch.float32)


@pytest.mark.parametrize(("kind", "side", "skipped"), [("dinov2", 3, 1), ("dinov3_vit", 4, 3)])
def test_the_teacher_gives_a_feature_for_each_token(tmp_path, kind, side, skipped):
    teacher = Teacher.load(str(small_teacher(tmp_path, kind)), CPU, torch.float32)
    features, classes = teacher.encode(torch.zeros(1, 3, 8, 12), (2, 3))
    gray = torch.tensor([0.0655, 0.19643, 0.41778]).view(1, 3, 1, 1)  # in ImageNet's normalisation
    states = teacher.model(gray.expand(1, 3, 2 * side, 3 * side)).last_hidden_state[0]
    torch.testing.assert_close(
        (features, classes), (states[skipped:], states[:1]), atol=1e-3, rtol=0
    )


@pytest.fixture(params=["bagel", "llada_o"])
def release(request, tmp_path):
    folder = shutil.copytree(REFERENCE_DIR / request.param, tmp_path / request.param)
    save_in_flux_layout(small_vae(channels=16), folder / "ae.safetensors")
    return reference_tokenizer(folder, folder)


SMALL_RELEASE = [
    "encoders.vae={channels: 16, stride: 2}",
    "images={latents: {max_side: 16, min_side: 8}, vit: {max_side: 16, min_side: 8}}",
    "images.vit_condition={max_side: 12, min_side: 8}",
    "sample={steps: 2, max_tokens: 2}",
]


def test_a_release_samples_as_it_is(tmp_path, release):
    sample(release, ["w5"], None, tmp_path / "out", None, SMALL_RELEASE)
    sample(release, ["w5"], tmp_path / "out/0000.png", tmp_path / "out", None, SMALL_RELEASE)
    assert (tmp_path / "out/0001.txt").exists()


@pytest.mark.timeout(200)
def test_a_release_streams_into_the_partitions_of_the_published_recipe(tmp_path, release):
    overrides = [f"model.init_from={release}", *SMALL_RELEASE, "data.sources=[builtin:scenes]"]
    overrides += ["train={steps: 1, batch_size: 2, precision: fp32}", "data.workers=0"]
    if release.name == "llada_o":
        teacher = small_teacher(tmp_path / "teacher")
        overrides.append(f"alignment={{teacher: {teacher}, layer: 2, repa_weight: 1}}")
    run = train(tmp_path / "run", *overrides, recipe=f"{release.name}/finetune", ranks=2)
    stored = {k: v for file in release.glob("ema*.safetensors") for k, v in load_file(file).items()}
    kept = {name: value for name, value in run.tensors().items() if "repa_mlp" not in name}
    torch.testing.assert_close(kept, stored, rtol=0, atol=0)  # the warm-up's first rate is 0


@pytest.mark.parametrize("branch", ["understanding", "generation"])
def test_a_release_loads_with_a_branch_off(tmp_path, branch):
    family = published_family(REFERENCE_DIR / "bagel", tmp_path, f"model.{branch}=false")
    parts = {family.part_of(name) for name in starting_model(family).state_dict()}
    kept = {"vit", "connector"} if branch == "generation" else {"generation", "latents"}
    assert parts == {"embeddings", "understanding", "head", *kept}


@pytest.mark.parametrize(
    ("recipe", "billions", "layers"),
    [
        ("bagel/pretrain", 14.6, 28),
        ("bagel/finetune", 14.6, 28),
        ("llada_o/finetune", 15.4, 32),
    ],
)
def test_the_published_recipes_have_the_published_sizes_and_names(recipe, billions, layers):
    offline = "model={init_from: null, language: {path: null}, vision: {path: null}}"
    with torch.device("meta"):
        state = dict(build_family(offline, recipe=recipe).build_model().named_parameters())
    assert round(sum(p.numel() for p in state.values() if p.requires_grad) / 1e9, 1) == billions
    width = len(state["connector.fc2.bias"])
    shapes = {
        "vit_pos_embed.pos_embed": (4900, width),
        "latent_pos_embed.pos_embed": (4096, width),
        "vit_model.vision_model.embeddings.patch_embedding.weight": (1152, 588),
        "vit_model.vision_model.embeddings.position_embedding.weight": (4900, 1152),
        "language_model.model.layers.0.self_attn.k_norm_moe_gen.weight": (128,),
        "vae2llm.weight": (width, 64),
    }
    assert {name: state[name].shape for name in shapes} == shapes
    files = (REFERENCE_DIR / recipe.partition("/")[0]).glob("ema*.safetensors")
    assert set(state) == {
        re.sub(r"layers\.\d+", f"layers.{number}", name)
        for file in files
        for name in load_file(file)
        for number in range(26 if name.startswith("vit_model") else layers)
    }


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["text={layout: sft, merge_segments: true}"], "its labels"),
        (["text={layout: ada_len_split, merge_segments: true}"], "undo the cuts"),
        (["alignment.teacher=a"], "would do nothing"),
        (["alignment.repa_weight=1"], "needs both its layer"),
        (["alignment={layer: 1, reg_weight: 1}"], "needs both its layer"),
        (["alignment={layer: 0, repa_weight: 1}"], "alignment.layer"),
        (["alignment.reg_weight=1", "model.generation=false"], "would do nothing"),
        (["model={generation: false, understanding: false}"], "both off"),
        (["model.generation=false", "data.sources.0.task=edit"], "model.generation is off"),
        (["text.weight=0", "flow.weight=0"], "nothing would be learnt"),
        (["optimizer={freeze: [vit], part_lr: {vit: 1}}"], "freeze covers it"),
        (["sample.block_steps=2"], "threshold: null"),
        (["train.batch_size=1", "data.sources.0.mandatory=true"], "at least 2"),
    ],
)
def test_recipes_that_would_leak_or_do_nothing_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        load_recipe("llada_o/tiny", overrides)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.qk_norm=false", "have True"),
        ("images.latents.max_side=24", "positions for 20 pixels"),
        ("model.tokenizer=builtin", "has rows for 128"),
        ("model.init_from=" + str(REFERENCE_DIR / "llada2"), "no llm_config.json"),
    ],
)
def test_settings_that_do_not_fit_a_release(tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        published_family(REFERENCE_DIR / "bagel", tmp_path, override)
