"""Adapters that stock peft and diffusers wrote, and ours as those and ComfyUI apply them."""

import copy
import json
import shutil

import peft
import pytest
import torch
from diffusers import Lumina2Pipeline, Lumina2Transformer2DModel
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from ds_train.commands.export import command
from ds_train.commands.trained import LoraChoice
from ds_train.errors import UserError
from ds_train.recipe.option_schema import ExportSection
from tests.commands.check.helpers import refused
from tests.commands.inference.helpers import run
from tests.helpers import ROOT, export, read_lines, train

pytestmark = pytest.mark.timeout(200)
RUN = ROOT / "tests/fixtures/v1/run"
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]
FROZEN = ["optimizer={lr: 1e-12, part_lr: {text: 1e-12}}", "train.steps=1"]
CONFIGS = {
    "plain": {"r": 2, "lora_alpha": 5, "target_modules": [*ATTENTION, "linear_1", "norm1.linear"]},
    "partial": {"r": 3, "target_modules": ["to_q", "to_v"], "use_rslora": True},
    "patterns": {"r": 2, "target_modules": ATTENTION, "rank_pattern": {"to_k": 4}}
    | {"alpha_pattern": {"to_v": 1}},
    "dora": {"r": 2, "target_modules": ["to_q", "to_v", "linear_3"], "use_dora": True},
}


def with_lora(base, out, lora, strength=1.0, *overrides, **settings):
    choice = LoraChoice(lora and str(lora), strength)
    command.export(base, out, ExportSection(**settings), overrides, lora=choice)
    return out


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """With random values, as a new Lumina has rows of zeros."""
    folder = export(RUN, tmp_path_factory.mktemp("lumina") / "base", format="diffusers")
    torch.manual_seed(0)
    weights = {name: torch.randn_like(t) / 4 for name, t in load_file(folder / WEIGHTS).items()}
    save_file(weights, folder / WEIGHTS)
    return folder


def transformer(base):
    return Lumina2Transformer2DModel.from_pretrained(base / "transformer")


def adapted(model, **config):
    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.LoraConfig(**config))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 8
    return model


def merged_by_peft(model):
    return copy.deepcopy(model).merge_and_unload().state_dict()


def merged_by_us(base, folder, adapter, strength=1.0, *overrides):
    out = with_lora(base, folder / "merged", adapter, strength, *overrides, format="diffusers")
    weights = {name: tensor.clone() for name, tensor in load_file(out / WEIGHTS).items()}
    shutil.rmtree(out)
    return weights


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=1e-5)


def applied_by_comfyui(weights, file):
    """As its comfy/lora.py maps a Lumina's layers, and its weight adapters patch them."""
    left, weights = load_file(file), dict(weights)
    for layer in [name.removesuffix(".weight") for name in weights if name.endswith(".weight")]:
        key, weight = f"diffusion_model.{layer}", weights[f"{layer}.weight"]
        if f"{key}.lora_B.weight" in left:
            new = weight + left.pop(f"{key}.lora_B.weight") @ left.pop(f"{key}.lora_A.weight")
            if f"{key}.dora_scale" in left:
                new *= left.pop(f"{key}.dora_scale") / weight.norm(dim=1, keepdim=True)
            weights[f"{layer}.weight"] = new
        for kind, ending in (("weight", "diff"), ("bias", "diff_b")):
            if f"{key}.{ending}" in left:
                weights[f"{layer}.{kind}"] = weights[f"{layer}.{kind}"] + left.pop(
                    f"{key}.{ending}"
                )
    assert not left
    return weights


@pytest.mark.parametrize("name", CONFIGS)
def test_pefts_adapter_gives_its_merged_weights_in_every_format(tmp_path, base, name):
    (model := adapted(transformer(base), **CONFIGS[name])).save_pretrained(tmp_path / "peft")
    expected = merged_by_peft(model)
    assert_same(merged_by_us(base, tmp_path, tmp_path / "peft"), expected)
    outputs = {"a": "upstream", "b": "diffusers", "c": "comfyui", "d.safetensors": "upstream"}
    for out, format in outputs.items():
        with_lora(base, tmp_path / out, tmp_path / "peft", format=format, adapter=True)
        assert_same(merged_by_us(base, tmp_path, tmp_path / out), expected)

    pipeline = Lumina2Pipeline(transformer(base), None, None, None, None)
    pipeline.load_lora_weights(tmp_path / "b")
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    assert_same(pipeline.transformer.state_dict(), expected)

    plain = load_file(export(base, tmp_path / "plain.safetensors"))
    whole = load_file(with_lora(base, tmp_path / "whole.safetensors", tmp_path / "peft"))
    assert_same(applied_by_comfyui(plain, tmp_path / "c/lora.safetensors"), whole)


@pytest.mark.parametrize("has_metadata", [False, True])
def test_diffusers_file(tmp_path, base, has_metadata):
    config = CONFIGS["patterns" if has_metadata else "plain"] | {"lora_alpha": 2 + has_metadata}
    model = adapted(transformer(base), **config)
    state = peft.get_peft_model_state_dict(model)
    state = {key.removeprefix("base_model.model."): value for key, value in state.items()}
    metadata = model.peft_config["default"].to_dict() if has_metadata else None
    Lumina2Pipeline.save_lora_weights(tmp_path, state, transformer_lora_adapter_metadata=metadata)
    assert_same(merged_by_us(base, tmp_path, tmp_path), merged_by_peft(model))


@pytest.fixture
def kohya(tmp_path, base):
    """Its tensors, the plain weights, and those with alpha / rank * up @ down added."""
    plain = load_file(export(base, tmp_path / "plain.safetensors"))
    tensors, expected = {}, dict(plain)
    for layer in ("layers.0.attention.qkv", "noise_refiner.0.adaLN_modulation.1"):
        outputs, inputs = plain[f"{layer}.weight"].shape
        down, up = torch.randn(4, inputs).half(), torch.randn(outputs, 4).half()
        key = f"lora_unet_{layer.replace('.', '_')}"
        tensors |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up}
        tensors[f"{key}.alpha"] = torch.tensor(1.0)
        expected[f"{layer}.weight"] = plain[f"{layer}.weight"] + up.float() @ down.float() / 4
    return tensors, plain, expected


def test_kohyas_file_at_any_strength(tmp_path, base, kohya):
    tensors, plain, expected = kohya
    idle = {
        "lora_te_q.lora_down.weight": torch.ones(2, 3),
        "lora_te_q.lora_up.weight": torch.zeros(3, 2),
    }
    save_file(
        tensors | idle, file := tmp_path / "dog.safetensors", {"modelspec.trigger_phrase": "sks"}
    )
    for strength in (1, -0.5):
        out = with_lora(base, tmp_path / f"{strength}.safetensors", file, strength)
        assert_same(load_file(out), {n: plain[n].lerp(expected[n], strength) for n in plain})
    with safe_open(with_lora(base, tmp_path / "a.safetensors", file, adapter=True), "pt") as opened:
        metadata = opened.metadata()
    assert (metadata["modelspec.trigger_phrase"], metadata["base_model"]) == ("sks", str(base))


def test_what_comfyui_trains_keeps_its_norms_and_biases_through_a_run(tmp_path, base, kohya):
    tensors, plain, expected = kohya
    changes = {"layers.0.ffn_norm1.diff": "weight", "x_embedder.diff_b": "bias"}
    for key, kind in changes.items():
        name = f"{key.rpartition('.')[0]}.{kind}"
        tensors[f"diffusion_model.{key}"] = change = torch.randn_like(plain[name])
        expected[name] = plain[name] + change
    tensors["diffusion_model.norm_final.diff"] = torch.zeros_like(plain["norm_final.weight"])
    save_file(tensors, file := tmp_path / "dog.safetensors")
    own = [f"data.sources=[{RUN.parent / 'shards'}]", f"model.init_from={base}", *FROZEN]
    run = train(tmp_path / "run", *own, f"lora.init_from={file}", recipe=RUN / "recipe.yaml")
    converted = with_lora(base, tmp_path / "a.safetensors", file, adapter=True)
    for out in (converted, export(run.path, tmp_path / "b.safetensors", adapter=True)):
        assert_same(applied_by_comfyui(plain, out), expected)


def test_a_doras_strength_can_be_folded_into_its_file(tmp_path, base):
    (model := adapted(transformer(base), **CONFIGS["dora"])).save_pretrained(tmp_path / "peft")
    plain, full = transformer(base).state_dict(), merged_by_peft(model)
    file = with_lora(base, tmp_path / "a.safetensors", tmp_path / "peft", 0.6, adapter=True)
    assert_same(merged_by_us(base, tmp_path, file), {n: plain[n].lerp(full[n], 0.6) for n in plain})


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"lora_te_q.lora_up.weight": torch.ones(3, 2)}, r"init_allow=\['lora_te\*'\]"),
        ({"lora_unet_layers_0_attention_out.lokr_w1": torch.ones(2)}, "LyCORIS"),
        ({"lora_unet_layers_0_attention_out.lora_up.weight": torch.ones(2)}, "lacks its down"),
        ({"lora_unet_layers_0_attention_qkv.lora_up.weight": torch.ones(9, 4)}, "trained on"),
        ({"lora_unet_layers_0_attention_qkv.dora_scale": torch.ones(1, 9)}, "over its inputs"),
    ],
)
def test_nothing_of_a_file_is_passed_over(tmp_path, base, kohya, more, message):
    save_file(kohya[0] | more, file := tmp_path / "dog.safetensors")
    with pytest.raises(UserError, match=message):
        with_lora(base, tmp_path / "out.safetensors", file)
    assert not list(tmp_path.glob("out*"))
    if "init_allow" in message:
        with_lora(base, tmp_path / "out.safetensors", file, 1, "model.init_allow=['lora_te*']")
        assert_same(load_file(tmp_path / "out.safetensors"), kohya[2])


def test_mistakes_lead_somewhere(tmp_path, base):
    adapted(transformer(base), **CONFIGS["plain"]).save_pretrained(folder := tmp_path / "peft")
    file, out = folder / "adapter_model.safetensors", tmp_path / "out.safetensors"
    for location in (folder, file):
        assert "in lora.init_from" in refused(tmp_path / "run", f"model.init_from={location}")
        with pytest.raises(UserError, match="add --lora"):
            export(location, out)
    for arguments, settings, message in [
        ([None, 0.5], {}, "has no adapters"),
        ([base / WEIGHTS], {}, "holds no LoRA"),
        ([tmp_path / "gone.safetensors"], {}, "does not exist"),
        ([shutil.copy(file, tmp_path / "alone.safetensors")], {}, "adapter_config.json beside"),
        ([folder], {"format": "diffusers"}, "several files"),
    ]:
        with pytest.raises(UserError, match=message):
            with_lora(base, out, *arguments, **settings)
    with pytest.raises(UserError, match="exists"):
        export(base, file)
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | {"init_lora_weights": "pissa"}))
    with pytest.raises(UserError, match="pissa"):
        with_lora(base, out, folder)


def test_sampling_with_an_adapter_is_sampling_from_the_merged_model(tmp_path, base, hub):
    adapted(transformer(base), **CONFIGS["plain"]).save_pretrained(tmp_path / "peft")
    hub.push("me/dog", tmp_path / "peft")
    merged = with_lora(base, tmp_path / "merged", tmp_path / "peft", 0.5)
    for arguments in ([merged], [base, "--lora", "me/dog", "--strength", 0.5], [base]):
        run("sample", *arguments, "--prompt", "a dog", "--steps", 2, "--out", tmp_path / "out")
    lines = read_lines(tmp_path / "out/prompts.jsonl")
    first, second, plain = (Image.open(tmp_path / "out" / line["file"]).tobytes() for line in lines)
    assert first == second != plain and (lines[1]["lora"], lines[1]["strength"]) == ("me/dog", 0.5)


def test_a_vision_language_adapter_with_a_whole_projector(tmp_path):
    base = export(ROOT / "tests/fixtures/v1/text/nanovlm", tmp_path / "a", format="transformers")
    config = {"target_modules": ["q_proj", "v_proj"], "modules_to_save": ["modality_projection"]}
    config |= {"r": 2, "use_dora": True}
    model = adapted(AutoModelForImageTextToText.from_pretrained(base), **config)
    model.save_pretrained(tmp_path / "peft")
    run = ROOT / "tests/fixtures/v1/text/nanovlm"
    ours = with_lora(run, tmp_path / "b", tmp_path / "peft", format="upstream", adapter=True)
    out = with_lora(run, tmp_path / "c", ours, format="transformers")
    found = AutoModelForImageTextToText.from_pretrained(out).state_dict()
    assert_same(found, merged_by_peft(model))
    back = with_lora(run, tmp_path / "d", ours, format="transformers", adapter=True)
    stock = peft.PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), back)
    assert_same(merged_by_peft(stock), merged_by_peft(model))


def test_a_run_goes_on_from_an_adapter_and_resumes_without_its_file(tmp_path, base):
    config = CONFIGS["dora"] | {"lora_alpha": 3}
    (model := adapted(transformer(base), **config)).save_pretrained(tmp_path / "peft")
    shards = f"data.sources=[{{path: {RUN.parent / 'shards'}, trigger: sks}}]"
    own = [shards, f"model.init_from={base}", "lora={rank: 2, alpha: 7, rslora: true}"]
    own += ["export={format: comfyui, adapter: true, ema: false}", "optimizer.weight_decay=0"]
    own.append(f"lora.init_from={tmp_path / 'peft'}")
    path, recipe = tmp_path / "dog", RUN / "recipe.yaml"
    first = train(path, *own, *FROZEN, ranks=2, recipe=recipe)
    assert first.checkpoint.lora.ranks["layers.*.attention.qkv"] == 4
    file = path / "exports/dog-step-00000001.safetensors"
    for adapter in (file, path):
        assert_same(merged_by_us(base, tmp_path, adapter), merged_by_peft(model))
    with safe_open(file, "pt") as opened:
        assert opened.metadata()["modelspec.trigger_phrase"] == "sks"

    shutil.rmtree(tmp_path / "peft")
    before = first.tensors()
    later = train(path, *own, "train.steps=2", recipe=recipe).tensors()
    changed = {name for name, value in before.items() if not value.equal(later[name])}
    assert {name.split(".")[-2] for name in changed} == {"lora_A", "lora_B", "lora_growth"}
