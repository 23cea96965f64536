import math
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from ds_train.checkpoint.weights import stored_tensors
from ds_train.data.records.conversations import Tokens
from ds_train.errors import UserError
from ds_train.families.llada2.convert import open_published
from ds_train.nn.decoder import DENSE_TYPES
from ds_train.objectives.next_token import causal_pack
from tests.helpers import ROOT, build_family, sample, train
from tests.text_helpers import numbered_tokenizer, source, starting_model, write_jsonl

REFERENCE = ROOT / "tests/reference/llada2"
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 512,
}


def dense(folder, kind, **settings):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 4, "vocab_size": 20}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3}
    sizes |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 3)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **sizes | settings)
    )
    model.save_pretrained(folder)
    numbered_tokenizer(folder / "tokenizer", 20, eos_token=("<end>", 3))
    return model, f"model={{backbone: {folder}, tokenizer: {folder / 'tokenizer'}}}"


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {}) for kind in DENSE_TYPES),
        (
            "llama",
            {"tie_word_embeddings": True, "rope_parameters": YARN, "max_position_embeddings": 2048},
        ),
        ("qwen3", {"vocab_size": 32}),
    ],
)
def test_a_dense_backbone_keeps_its_logits_and_gains_a_mask_token(tmp_path, kind, settings):
    stock, override = dense(tmp_path, kind, **settings)
    family, ids = build_family(override, recipe="llada2/tiny"), np.arange(20)
    pack = causal_pack([Tokens(ids, ids > 0)])._replace(targets=None)
    logits, expected = starting_model(family)(pack), stock(pack.ids[None]).logits[0, :-1]
    torch.testing.assert_close(logits[:, : expected.shape[1]], expected, atol=1e-4, rtol=0)
    assert (family.diffusion.mask_id, logits.shape[1]) == (20, max(21, expected.shape[1]))


def test_backbones_that_would_compute_something_else_are_refused(tmp_path):
    for message, settings in {
        "at most 64 tokens": {"sliding_window": 64},
        "dynamic positions": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    }.items():
        with pytest.raises(UserError, match=message):
            build_family(dense(tmp_path, "mistral", **settings)[1], recipe="llada2/tiny")
    with pytest.raises(UserError, match=r"goes in model\.backbone"):
        build_family(f"model.init_from={tmp_path}", recipe="llada2/tiny")
    _, override = dense(tmp_path, "llama")
    weights = load_file(tmp_path / "model.safetensors")
    save_file(
        {k: v.clone() for k, v in weights.items() if k != "model.norm.weight"},
        tmp_path / "model.safetensors",
    )
    with pytest.raises(UserError, match=r"norm\.weight should be \[16\], but is missing"):
        starting_model(build_family(override, recipe="llada2/tiny"))


@pytest.mark.timeout(200)
def test_a_run_resumes_after_its_backbone_has_gone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dense(tmp_path / "base", "qwen2")
    table = write_jsonl(tmp_path / "a.jsonl", [{"question": "w5 w6", "answer": "w7 w8 w9"}])
    overrides = [
        "model={backbone: base, tokenizer: base/tokenizer}",
        source(table),
        "data.workers=0",
    ]
    overrides += ["train.batch_size=2", "log.every=1", "sample.prompts=[]"]
    train(tmp_path / "run", *overrides, "train.steps=1", recipe="llada2/tiny")
    shutil.rmtree(tmp_path / "base")
    assert (
        len(train(tmp_path / "run", *overrides, "train.steps=2", recipe="llada2/tiny").metrics) == 2
    )


def test_stacked_experts_load_like_separate_ones(tmp_path):
    weights, config = (
        load_file(REFERENCE / "model.safetensors"),
        published(tmp_path / "a")[1].config,
    )
    for layer in (1, 2):
        for kind in ("gate", "up", "down"):
            names = [f"model.layers.{layer}.mlp.experts.{n}.{kind}_proj.weight" for n in range(16)]
            weights[f"model.layers.{layer}.mlp.experts.{kind}_proj"] = torch.stack(
                [weights.pop(name) for name in names]
            )
    save_file(weights, tmp_path / "model.safetensors")
    both = [
        {k: v.read() for k, v in open_published(str(path), config).items()}
        for path in (tmp_path, REFERENCE)
    ]
    torch.testing.assert_close(*both, atol=0, rtol=0)


def published(folder):
    """With its tokenizer beside it, and the `auto_map` whose code is neither there nor wanted."""
    shutil.copytree(REFERENCE, folder)
    numbered_tokenizer(folder, 128, eos_token=("<end>", 124), mask_token=("<mask>", 127))
    overrides = [f"model.init_from={folder}", "chat.max_tokens=64"]
    return overrides, build_family(*overrides, recipe="llada2/tiny")


@pytest.mark.timeout(200)
def test_a_published_checkpoint_trains_in_partitions_and_its_biases_stay_exact(tmp_path):
    overrides, family = published(tmp_path / "base")
    table = write_jsonl(tmp_path / "a.jsonl", [{"question": "w5 w6", "answer": "w7 w8 w9"}])
    settings = ["train={steps: 1, precision: bf16}", "schedule.start=0", "data.workers=0"]
    run = train(
        tmp_path / "run", *overrides, *settings, source(table), recipe="llada2/tiny", ranks=2
    )
    expected = {name: value.data for name, value in stored_tensors(starting_model(family)).items()}
    assert expected["layers.1.mlp.gate.e_score_correction_bias"].any()
    torch.testing.assert_close(run.tensors(), expected, atol=0, rtol=0)

    flags = ["chat.max_tokens=64", "diffusion.block_size=4", "sample.max_tokens=16"]
    for path in (run.path, tmp_path / "base"):
        sample(path, ["w5"], None, tmp_path / "out", None, flags)
    assert (tmp_path / "out/0000.txt").read_text() == (tmp_path / "out/0001.txt").read_text() != ""


@pytest.mark.parametrize(
    ("size", "total", "active"), [("mini", 16.26, 1.43), ("flash", 102.9, 6.15)]
)
def test_the_published_sizes(size, total, active):
    family = build_family("model.init_from=null", recipe=f"llada2/{size}")
    with torch.device("meta"):
        sizes = {name: math.prod(p.shape) for name, p in family.build_model().named_parameters()}
    idle = (
        sum(count for name, count in sizes.items() if family.part_of(name) == "experts") * 248 / 256
    )
    assert sum(sizes.values()) / 1e9 == pytest.approx(total, rel=5e-4)
    assert (sum(sizes.values()) - idle) / 1e9 == pytest.approx(active, abs=0.006)
    assert {family.part_of(name) for name in sizes} == set(family.recipe.parts)
