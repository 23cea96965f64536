"""Exports, loaded by stock transformers and peft."""

import peft
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from ds_train.family import Prompt
from tests.families.nanovlm.test_pretrained import noise, said
from tests.helpers import ROOT, export, train, trained_model
from tests.text_helpers import source, write_conversations

pytestmark = pytest.mark.timeout(200)


@pytest.fixture(scope="module")
def adapted(tmp_path_factory, smolvlm):
    folder = tmp_path_factory.mktemp("adapted")
    settings = [source(write_conversations(folder, 6, with_images=True)), "data.workers=0"]
    settings += [f"model.init_from={smolvlm}", "lora={rank: 2, alpha: 4, full_parts: [projector]}"]
    settings += ["train={steps: 3, batch_size: 2}", "sample.max_tokens=12"]
    settings += ["optimizer={lr: 0.05, part_lr: {vision: 0.05, projector: 0.05, language: 0.05}}"]
    return train(folder / "run", *settings, recipe="nanovlm/smolvlm").path


def stock_answer(model, processor, picture, max_tokens):
    text = processor.apply_chat_template([said("user", None, "What?")], add_generation_prompt=True)
    inputs = processor(text=text, images=[picture], return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=max_tokens)[0, inputs["input_ids"].shape[1] :]
    return inputs, processor.decode(ids, skip_special_tokens=True).strip()


def test_a_fine_tuned_smolvlm_gives_our_greedy_tokens(tmp_path, adapted, smolvlm):
    out, picture = export(adapted, tmp_path / "a", format="transformers"), noise((40, 25))
    merged = AutoModelForImageTextToText.from_pretrained(out)
    processor = AutoProcessor.from_pretrained(out, backend="pil")
    family, model = trained_model(adapted)
    inputs, answer = stock_answer(merged, processor, picture, 12)
    assert answer and [answer] == family.generate(model, [Prompt("What?", picture)])

    base, expected = AutoModelForImageTextToText.from_pretrained(smolvlm), merged(**inputs).logits
    assert not torch.allclose(base(**inputs).logits, expected, atol=0.1)
    adapters = export(adapted, tmp_path / "b", format="transformers", adapter=True)
    found = peft.PeftModel.from_pretrained(base, adapters)(**inputs).logits
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [(40, 25), (7, 7), (9, 60)])
def test_a_nanovlm_brings_a_processor_that_tiles_as_we_do(tmp_path, size):
    run, picture = ROOT / "tests/fixtures/v1/text/nanovlm", noise(size)
    out = export(run, tmp_path / "a", format="transformers")
    stock = AutoModelForImageTextToText.from_pretrained(out)
    processor = AutoProcessor.from_pretrained(out, trust_remote_code=True)
    family, model = trained_model(run)
    inputs, answer = stock_answer(stock, processor, picture, family.recipe.sample.max_tokens)
    ids, tiles = family.batches.encode_prompt(Prompt("What?", picture))
    tiles = family.batches.tiles_of(tiles, torch.tensor(ids))
    assert ids == inputs["input_ids"][0].tolist()
    torch.testing.assert_close(tiles.pixels / 127.5 - 1, inputs["pixel_values"][0])
    assert [answer] == family.generate(model, [Prompt("What?", picture)])
    seen = stock.model.vision_model(inputs["pixel_values"][0]).last_hidden_state
    ours = model.vision(tiles.in_range(family.architecture.pixel_range).pixels)
    torch.testing.assert_close(seen, ours, atol=1e-4, rtol=0)
