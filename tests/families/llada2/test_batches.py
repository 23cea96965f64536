import numpy as np
import pytest
import torch

from ds_train.families.llada2.data import Term
from tests.helpers import build_family, image_bytes
from tests.text_helpers import first_epoch, numbered_tokenizer, source, starting_model, write_jsonl

END = "<|im_end|>"
TURNS = [{"role": role, "content": text} for text in "xy" for role in ("user", "assistant")]


def encode(folder, records, *overrides):
    table = write_jsonl(folder / "a.jsonl", records)
    family = build_family(source(table), "diffusion.noise=[1, 1]", *overrides, recipe="llada2/tiny")
    return family, *first_epoch(family)


def targets(folder, record, *overrides):
    """The answer's text, and the length of the fill."""
    family, encoded, _ = encode(folder, [record], *overrides)
    batch = family.collate([encoded["line 1"]])
    answer, fill = (batch.pack.targets[batch.terms == term] for term in (Term.ANSWER, Term.FILL))
    assert (fill == family.chat.tokenizer.eos_token_id).all()
    return family.chat.tokenizer.decode(answer), family.counts(batch)["fill"]


@pytest.mark.parametrize(
    ("overrides", "fill"),
    [
        (["diffusion.block_size=8"], 2),
        (["diffusion.block_size=23"], 0),
        (["diffusion={block_size: 8, fill_blocks: 2}"], 18),
        (["diffusion={block_size: 8, fill_blocks: 2}", "chat.max_tokens=50"], 4),
        (["diffusion.fill=full", "chat.max_tokens=100"], 54),
    ],
)
def test_the_last_answer_and_its_fill_are_the_targets(tmp_path, overrides, fill):
    """The conversation has 46 tokens."""
    assert targets(tmp_path, {"messages": TURNS}, *overrides) == (f"y{END}\n", fill)


def test_an_answer_that_is_cut_gets_no_end_token(tmp_path):
    record = {"question": "q", "answer": "abcdefgh"}
    assert targets(tmp_path, record, "chat={max_tokens: 24, too_long: cut}") == ("abcd", 0)


def test_ready_made_ids_are_filled_by_the_recipe_and_always_end(tmp_path):
    padded = {"input_ids": [64, 65, 66, *[256] * 5000], "prompt_lengths": 2}
    assert targets(tmp_path, padded) == (f"c{END}", 0)
    assert targets(tmp_path, padded, "diffusion.fill=full") == (f"c{END}", 2044)
    assert targets(tmp_path, {"input_ids": [64, 65, 66, 67], "prompt_lengths": 2}) == ("cd", 4)


def test_unusable_samples_are_skipped_by_name(tmp_path):
    (tmp_path / "a.png").write_bytes(image_bytes())
    mask_id = build_family(recipe="llada2/tiny").diffusion.mask_id
    records = [{"image": "a.png", "answer": "a"}, {"input_ids": [64, mask_id]}]
    _, encoded, skipped = encode(tmp_path, [*records, {"question": "<image>\n", "answer": "a"}])
    assert "cannot read" in skipped["line 1"] and "holds the mask token" in skipped["line 2"]
    assert list(encoded) == ["line 3"]


def test_the_total_is_one_mean_over_masked_tokens_plus_the_confidence_term(tmp_path):
    records = [{"question": "q" * n, "answer": "a" * n} for n in range(1, 6)]
    family, encoded, _ = encode(tmp_path, records, "diffusion={confidence: 2, noise: [0.5, 0.9]}")
    model, batch = starting_model(family, scale=5), family.collate(list(encoded.values()))
    logits = model(batch.pack._replace(targets=None))
    batch.pack.targets[::3] = logits.argmax(dim=1)[::3]
    counts, sums = family.counts(batch), family.losses(model, batch).sums
    total = sum(
        weight * sums[term] / counts[term] for term, weight in family.loss_weights(counts).items()
    )

    entropy = torch.distributions.Categorical(logits=logits).entropy()
    confidence = entropy[logits.argmax(dim=1) == batch.pack.targets].sum() / len(logits)
    expected = torch.nn.functional.cross_entropy(logits, batch.pack.targets) + 2 * confidence
    assert counts["fill"] and confidence > 0.1
    np.testing.assert_allclose(total.item(), expected.item(), rtol=1e-5)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [("{fill: full}", 4), ("{fill: full, fill_token: eos}", 3), ("{fill: block}", 3)],
)
def test_a_full_length_is_reached_with_the_pad_token(tmp_path, settings, expected):
    numbered_tokenizer(tmp_path, 20, eos_token=("<end>", 3), pad_token=("<pad>", 4))
    overrides = [f"model.tokenizer={tmp_path}", f"diffusion={settings}", "chat.max_tokens=64"]
    family, encoded, _ = encode(tmp_path, [{"question": "w5", "answer": "w6 w7"}], *overrides)
    batch = family.collate([encoded["line 1"]])
    assert set(batch.pack.targets[batch.terms == Term.FILL].tolist()) == {expected}
