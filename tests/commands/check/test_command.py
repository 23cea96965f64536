import json

import pytest
from diffusers import AutoencoderKL
from transformers import Gemma2Config

from ds_train.checkpoint.pretrained import NeedsDownload, headers_only
from ds_train.cli import app
from ds_train.errors import UserError
from ds_train.families.unified.convert import open_release
from tests.commands.check.helpers import QUICK, Page, checked
from tests.conftest import REFERENCE_DIR
from tests.families.unified.helpers import published_overrides
from tests.helpers import image_bytes, read_lines, train, write_tar
from tests.text_helpers import numbered_tokenizer, source


def test_training_takes_the_folder_and_agrees(tmp_path, small, capsys):
    settings = [
        *small,
        "train={steps: null, epochs: 0.5}",
        "lora={rank: 2, allow_random_base: true}",
    ]
    report = checked(tmp_path, *settings)
    printed, meta_model = capsys.readouterr().out, report.need.meta_model
    assert "5 steps of 5 samples; 10 per epoch" in printed
    run = train(tmp_path, *settings)
    assert (
        f"{meta_model.count(True):,} trained parameters, {meta_model.count(False):,} frozen"
        in run.output
    )
    assert read_lines(tmp_path / "metrics.jsonl")[-1]["step"] == report.length.count


def test_bad_samples_are_named_and_texts_stay_texts(tmp_path, capsys):
    markup, picture = "<script>alert(1)</script> {{ 7 * 7 }}", image_bytes((64, 64), "BMP")
    files = {"whole.bmp": picture, "whole.txt": markup, '"><b>\x1b[2J.bmp': picture}
    files |= {"cut.bmp": picture[:200], "cut.txt": "cut"}
    data = [*QUICK, source(write_tar(tmp_path / "a.tar", files)), "captions.dropout=0"]
    with pytest.raises(UserError, match=r"67% of the samples are skipped.*data.max_skipped"):
        checked(tmp_path, *data, samples=3, decode=3)
    printed, page = capsys.readouterr().out, Page(tmp_path)
    assert "such as cut in" in printed and '"><b>\\x1b[2J' in printed and "\x1b" not in printed
    assert markup in page.text() and '"><b>' in page.text()
    assert not page.all("script") and not page.all("link")
    assert [image["src"][:11] for image in page.all("img")] == ["data:image/"]


def test_the_findings_come_first_and_the_recipe_only_on_request(tmp_path, small, capsys):
    arguments = ["check", "lumina/tiny", *small, f"run.dir={tmp_path}", "--samples=0"]
    app([*arguments, "--gpu-memory=0.001"], standalone_mode=False)
    printed = capsys.readouterr().out
    assert "does not fit" in printed.split("\n\n")[0] and "weight_decay" not in printed
    app([*arguments, "--show-recipe"], standalone_mode=False)
    printed = capsys.readouterr().out
    assert printed.startswith("Findings   None") and "weight_decay" in printed


def test_a_family_without_the_optional_methods(tmp_path, shards):
    recipe = tmp_path / "bytes.yaml"
    recipe.write_text("{family: 'tests.own_family:Bytes', train: {steps: 2, batch_tokens: 200}}")
    report = checked(tmp_path / "run", source(shards), recipe=recipe, samples=2, decode=5)
    assert report.need.meta_model.count(True) == 256 * 16 + 17  # the tied weight counts once
    page = Page(tmp_path / "run")
    assert not report.need.gaps and len(page.all("img")) == 2 and '{"captions"' in page.text()


def test_encoders_need_only_their_configs(tmp_path, small):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "head_dim": 4}
    Gemma2Config(vocab_size=9, **sizes).save_pretrained(tmp_path / "text")
    numbered_tokenizer(tmp_path / "text", 9)
    (vae := AutoencoderKL(block_out_channels=[32], latent_channels=4)).save_config(tmp_path / "vae")
    encoders = {
        "text": {"path": str(tmp_path / "text")},
        "vae": {"path": str(tmp_path / "vae"), "channels": 4, "stride": 1},
    }
    settings = [*small, *QUICK, f"encoders={json.dumps(encoders)}"]
    report = checked(tmp_path / "run", *settings)
    assert list(report.encoders) == ["text encoder", "VAE"] and not report.need.gaps
    assert report.encoders["VAE"] == sum(each.numel() for each in vae.parameters())

    with pytest.raises(UserError, match=r"Set encoders\.vae\.channels=4"):
        checked(tmp_path / "run", *settings, "encoders.vae.channels=16")
    assert "an encoder could not be opened" in Page(tmp_path / "run").text()
    with pytest.raises(UserError, match=r"absent\.safetensors does not exist"):
        checked(tmp_path / "run", *settings, f"encoders.vae.path={tmp_path}/absent.safetensors")


def test_a_published_folder_gives_its_sizes(tmp_path, shards):
    release = REFERENCE_DIR / "bagel"
    published = published_overrides(release, tmp_path / "tokenizer")
    settings = [*published, *QUICK, source(shards), "sample.prompts=[]"]
    settings += ["encoders.vae=null", "model.interpolate_positions=true"]  # it has no VAE
    settings += ["model.init_allow=['vae2llm.*', 'llm2vae.*']"]
    report = checked(tmp_path / "run", *settings, recipe="bagel/tiny")
    assert report.need.meta_model.count(True, "head") == 128 * 32


def test_a_silent_hub_does_not_start_a_download(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with headers_only(), pytest.raises(NeedsDownload, match="does not list the files"):
        open_release("nobody/nothing", False)
