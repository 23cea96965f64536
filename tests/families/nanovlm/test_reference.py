"""Against what the published code computes from a small random checkpoint."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from ds_train.data.records.conversations import Tokens
from ds_train.families.nanovlm.convert import open_published
from ds_train.families.nanovlm.model import Tiles
from ds_train.objectives.next_token import causal_pack
from tests.helpers import build_family
from tests.text_helpers import numbered_tokenizer, starting_model

pytestmark = pytest.mark.reference


class Case:
    def __init__(self, folder, scratch):
        self.folder = folder
        self.facts = json.loads((folder / "case.json").read_text())
        self.tensors = load_file(folder / "case.safetensors")
        config = json.loads((folder / "config.json").read_text())
        tokenizer = numbered_tokenizer(
            scratch, config["lm_base_vocab_size"], eos_token=("<|im_end|>", 3)
        )
        self.family = build_family(
            f"model={{init_from: {folder}, tokenizer: {tokenizer}}}",
            f"chat.max_tokens={config['lm_max_length']}",
            recipe="nanovlm/tiny",
        )
        self.model = starting_model(self.family)

    def each(self, name):
        return [self.tensors[f"sample{n}.{name}"] for n in range(self.facts["num_samples"])]

    def inputs(self):
        """All the samples in one pack."""
        pairs = zip(self.each("input_ids"), self.each("answer_mask"), strict=True)
        pack = causal_pack([Tokens(ids.numpy(), mask.numpy()) for ids, mask in pairs])
        rows = (pack.ids == self.family.batches.placeholder_id).nonzero()[:, 0]
        return pack, Tiles(torch.cat(self.each("pixel_values")), rows)


@pytest.fixture(scope="module")
def case(request, tmp_path_factory):
    folder = request.config.getoption("--reference-dir") / "nanovlm"
    return Case(folder, tmp_path_factory.mktemp("tokenizer"))


def test_the_placeholder_and_the_pixel_range_are_the_published_ones(case):
    assert case.family.batches.placeholder_id == case.facts["image_token_id"]
    assert case.family.architecture.pixel_range == (0, 1)


def test_image_embeddings_and_logits(case):
    pack, tiles = case.inputs()
    embeddings = case.model.embed_tiles(tiles.pixels)
    torch.testing.assert_close(embeddings, torch.cat(case.each("image_embeds")), atol=1e-4, rtol=0)
    logits = case.model(pack._replace(rows=torch.arange(len(pack.ids)), targets=None), tiles)
    torch.testing.assert_close(logits, torch.cat(case.each("logits")), atol=1e-4, rtol=0)


def test_labels_and_losses(case):
    pack, tiles = case.inputs()
    labels = torch.full_like(pack.ids, case.facts["ignore_index"]).index_put(
        (pack.rows,), pack.targets
    )
    assert torch.equal(labels, torch.cat(case.each("labels")))
    loss = case.model(pack, tiles).loss
    assert loss.mean().item() == pytest.approx(case.facts["loss"], rel=1e-5)
    per_sample = [part.mean().item() for part in loss.split(case.facts["num_targets"])]
    assert per_sample == pytest.approx(case.facts["loss_per_sample"], rel=1e-5)


def test_gradient_norms(case, tmp_path):
    case.model.zero_grad()
    case.model(*case.inputs()).loss.mean().backward()
    # Importing tensors that are filled with their own number shows where each published one went.
    stored = load_file(case.folder / "model.safetensors")
    numbered = {key: torch.full_like(value, n) for n, (key, value) in enumerate(stored.items())}
    save_file(numbered, tmp_path / "model.safetensors")
    origins = open_published(str(tmp_path), case.family.architecture)
    squares = dict.fromkeys(case.facts["grad_norms"], 0.0)
    for name, parameter in case.model.named_parameters():
        squares[list(stored)[int(origins[name].read().max())]] += (
            parameter.grad.square().sum().item()
        )
    norms = {key: square**0.5 for key, square in squares.items()}
    assert norms == pytest.approx(case.facts["grad_norms"], rel=1e-4, abs=1e-7)
