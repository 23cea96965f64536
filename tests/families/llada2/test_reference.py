"""Against what the published code computes from a small random checkpoint."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from ds_train.families.llada2.convert import open_published
from ds_train.nn.attention.patterns import is_visible
from ds_train.objectives.masked_diffusion import Noised
from tests.helpers import build_family
from tests.nn.test_flex import flex_mask
from tests.text_helpers import numbered_tokenizer, starting_model

pytestmark = pytest.mark.reference


class Case:
    def __init__(self, folder, scratch):
        self.folder = folder
        self.facts = facts = json.loads((folder / "case.json").read_text())
        self.tensors = load_file(folder / "case.safetensors")
        tokenizer = numbered_tokenizer(
            scratch,
            json.loads((folder / "config.json").read_text())["vocab_size"],
            eos_token=("<end>", facts["pad_token_id"]),
            mask_token=("<mask>", facts["mask_token_id"]),
        )
        self.family = build_family(
            f"model={{init_from: {folder}, tokenizer: {tokenizer}}}",
            f"diffusion.block_size={facts['block_size']}",
            f"chat.max_tokens={facts['seq_len']}",
            recipe="llada2/tiny",
        )
        self.model = starting_model(self.family)
        self.masked = self.tensors["labels"] != facts["ignore_index"]

    def diffusion(self, mode, shift=0):
        block_size = self.facts["block_size"] if mode == "block_diffusion" else None
        return replace(self.family.diffusion, block_size=block_size, shift=shift)

    def samples(self, prompt_lengths=None):
        arrays = self.tensors["clean_ids"].numpy(), self.masked.numpy()
        return list(map(Noised, *arrays, prompt_lengths or self.facts["prompt_lengths"]))


@pytest.fixture(scope="module")
def case(request, tmp_path_factory):
    folder = request.config.getoption("--reference-dir") / "llada2"
    return Case(folder, tmp_path_factory.mktemp("tokenizer"))


def test_the_mask_and_the_positions(case):
    length, diffusion = case.facts["seq_len"], case.diffusion("block_diffusion")
    clean, noisy = diffusion.halves(length, 0)
    rows = torch.tensor([*(length + position for position in clean), *noisy])  # theirs, for ours
    ours = is_visible(torch.from_numpy(diffusion.spans(length, 0)), torch.arange(len(rows)))
    theirs = case.tensors["attention_mask"][rows]
    assert ours.equal(theirs[:, rows]) and ours.equal(flex_mask(diffusion.spans(length, 0)))
    assert ours.sum() == theirs.sum(), "the rows that we leave out must be seen by none of ours"
    positions = diffusion.pack(case.samples([0])).positions
    assert torch.equal(positions, case.tensors["position_ids"][rows])


@pytest.mark.parametrize("mode", ["block_diffusion", "full_attention_noisy_input"])
def test_logits_at_every_noisy_position(case, mode):
    count, length = case.masked.shape
    pack = case.diffusion(mode).pack(case.samples([0] * count))
    rows = torch.arange(len(pack.ids)).view(count, -1)[:, -length:]
    assert torch.equal(pack.ids[rows], case.tensors["noisy_ids"])
    logits = case.model(pack._replace(rows=rows.flatten(), targets=None)).view(count, length, -1)
    torch.testing.assert_close(logits, case.tensors[f"logits.{mode}"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("mode", ["block_diffusion", "full_attention_noisy_input"])
@pytest.mark.parametrize(("labels", "shift"), [("same_token", 0), ("shifted", 1)])
def test_losses(case, mode, labels, shift):
    loss = case.model(case.diffusion(mode, shift).pack(case.samples())).loss
    expected = case.facts["loss"][mode]
    assert loss.mean().item() == pytest.approx(expected[labels], rel=1e-5)
    per_sample = [part.mean().item() for part in loss.split(case.masked.sum(dim=1).tolist())]
    assert per_sample == pytest.approx(expected[f"{labels}_per_sample"], rel=1e-5)


def test_gradient_norms(case, tmp_path):
    case.model.zero_grad()
    case.model(case.diffusion("block_diffusion").pack(case.samples())).loss.mean().backward()
    of_end_token = case.model.embed_tokens.weight.grad[case.facts["pad_token_id"]]
    assert of_end_token.any(), "unlike in the published code, the end token's row learns"
    of_end_token.zero_()

    # Importing tensors that are filled with their own number shows where each published one went.
    stored = load_file(case.folder / "model.safetensors")
    numbered = {key: torch.full_like(value, n) for n, (key, value) in enumerate(stored.items())}
    save_file(numbered, tmp_path / "model.safetensors")
    origins = open_published(str(tmp_path), case.family.config)
    squares = torch.zeros(len(stored), dtype=torch.float64)
    for name, parameter in case.model.named_parameters():
        numbers = origins[name].read().long().flatten()
        squares.index_add_(0, numbers, parameter.grad.double().square().flatten())
    norms = dict(zip(stored, squares.sqrt().tolist(), strict=True))
    expected = case.facts["grad_norms"]
    assert {key: norms[key] for key in expected} == pytest.approx(expected, rel=1e-4, abs=1e-7)
