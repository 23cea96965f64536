"""An export stands alone: ds_train reopens it, and it has what the publishers' loaders read."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from ds_train.checkpoint.format import Checkpoint
from ds_train.errors import UserError
from tests.commands.test_export import RUNS, V1
from tests.helpers import export, image_bytes, sample

FORMATS = [(family, "upstream") for family in RUNS]
FORMATS += [("lumina", "diffusers"), ("nanovlm", "transformers"), ("llada2", "transformers")]
BRIEFLY = {"lumina": ["sample.steps=2"], "modus": ["sample={steps: 2, targets: [depth]}"]}


def generated(model, family, folder):
    folder.mkdir()
    (image := folder / "given").write_bytes(image_bytes((12, 12)))
    given = image if family in ("nanovlm", "modus") else None
    sample(Path(model), ["a red circle"], given, folder, None, BRIEFLY.get(family, []))
    return {file.name: file.read_bytes() for file in folder.glob("0*")}


def config(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


@pytest.mark.parametrize(("family", "format"), FORMATS)
def test_it_samples_as_its_run_did_when_moved_or_pushed(tmp_path, hub, family, format):
    moved = export(RUNS[family], tmp_path / "out", format=format).rename(tmp_path / "moved")
    hub.push("me/mine", moved)
    expected = generated(RUNS[family], family, tmp_path / "run")
    assert expected and generated(moved, family, tmp_path / "folder") == expected
    assert generated("me/mine", family, tmp_path / "name") == expected


def test_a_version_1_description_is_read(tmp_path):
    out = export(RUNS["llada_o"], tmp_path / "out")
    shutil.copy(V1 / "export/ds_train.json", out)
    expected = generated(RUNS["llada_o"], "llada_o", tmp_path / "run")
    assert generated(out, "llada_o", tmp_path / "export") == expected


def test_a_description_names_no_data_and_runs_no_code(tmp_path):
    out = export(RUNS["llada2"], tmp_path / "out")
    values = config(out, "ds_train")
    assert "talk.jsonl" not in json.dumps(values)
    values["recipe"]["family"] = "os:system"
    (out / "ds_train.json").write_text(json.dumps(values))
    with pytest.raises(UserError, match="If you trust it, add family=os:system"):
        generated(out, "llada2", tmp_path / "samples")


@pytest.mark.parametrize(("family", "format"), [each for each in FORMATS if each[0] != "lumina"])
def test_transformers_4_can_read_the_tokenizer(tmp_path, family, format):
    values = config(export(RUNS[family], tmp_path / "out", format=format), "tokenizer_config")
    assert values["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert isinstance(values.get("extra_special_tokens", {}), dict)


@pytest.mark.parametrize(
    ("family", "files"),
    [
        ("bagel", ["ema.safetensors", "config.json", "vocab.json", "merges.txt"]),
        ("modus", ["model.safetensors", "vocab.json", "merges.txt", "added_tokens.json"]),
        ("llada_o", ["ema.safetensors.index.json", "tokenizer.json"]),
    ],
)
def test_a_unified_export_has_the_files_of_its_release(tmp_path, family, files):
    out = export(RUNS[family], tmp_path / "out")
    assert all((out / name).is_file() for name in files)
    language, vision = config(out, "llm_config"), config(out, "vit_config")
    assert "rope_theta" in language and "rope_parameters" not in language
    if family == "bagel":  # its own loader drops the last layer, and vLLM builds them all
        served = config(out, "config")
        assert served["model_type"] == "bagel" and served["llm_config"].items() >= language.items()
        assert served["vit_config"]["num_hidden_layers"] == vision["num_hidden_layers"] - 1


@pytest.mark.parametrize("ema", [False, True])
def test_luminas_demo_finds_its_arguments_and_the_ema(tmp_path, ema):
    out = export(RUNS["lumina"], tmp_path / "out", ema=ema)
    arguments = torch.load(out / "model_args.pth", weights_only=True)
    assert (arguments.model_parallel_size, arguments.qk_norm) == (1, True)
    assert arguments.model.startswith("NextDiT_") and json.dumps(arguments.__dict__)
    for stem, is_ema in (("consolidated", ema), ("consolidated_ema", True)):
        found = load_file(out / f"{stem}.00-of-01.safetensors")
        expected = Checkpoint.find(RUNS["lumina"]).model_weights(is_ema)
        assert all(torch.equal(found[name], each.read()) for name, each in expected.items())


def test_nanovlms_code_stops_at_the_token_that_ends_an_answer(tmp_path):
    out = export(RUNS["nanovlm"], tmp_path / "out")
    assert AutoTokenizer.from_pretrained(config(out, "config")["lm_tokenizer"]).eos_token == (
        "<|im_end|>"
    )
