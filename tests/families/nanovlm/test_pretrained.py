"""Against stock transformers, with small random models in the published layouts."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from ds_train.data.records.tokenizers import open_tokenizer
from ds_train.errors import UserError
from ds_train.family import Prompt
from tests.helpers import build_family, sample, train
from tests.text_helpers import first_epoch, source, starting_model, write_jsonl


def noise(size, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


def said(role, *parts):
    content = [
        {"type": "image"} if part is None else {"type": "text", "text": part} for part in parts
    ]
    return {"role": role, "content": content}


@pytest.fixture(scope="module")
def stock(smolvlm):
    processor = transformers.AutoProcessor.from_pretrained(smolvlm, backend="pil")
    model = transformers.AutoModelForImageTextToText.from_pretrained(smolvlm)

    def inputs(messages, pictures, prompt=False):
        text = processor.apply_chat_template(messages, add_generation_prompt=prompt)
        return processor(text=text, images=pictures[: text.count("<image>")], return_tensors="pt")

    return model, inputs, processor


@pytest.mark.parametrize("seed", range(25))
def test_smolvlm_tokens_and_pixels_equal_the_stock_processors(smolvlm, stock, seed):
    rng = np.random.default_rng(seed)
    picture = noise(rng.choice([4, 15, 16, 17, 33, 48, 100, 257], 2).tolist(), seed)
    family = build_family(f"model.init_from={smolvlm}", recipe="nanovlm/tiny")
    ids, tiles = family.batches.encode_prompt(Prompt("Why?", picture))
    tiles = family.batches.tiles_of(tiles, torch.tensor(ids))
    theirs = stock[1]([said("user", None, "Why?")], [picture], prompt=True)
    assert ids == theirs["input_ids"][0].tolist()
    torch.testing.assert_close(tiles.pixels / 127.5 - 1, theirs["pixel_values"][0])


@pytest.mark.timeout(200)
def test_a_smolvlm_run_has_the_stock_loss_and_outlives_its_base(tmp_path, smolvlm, stock):
    model, inputs, _ = stock
    pictures = [noise((50, 20)), noise((9, 30), 1)]
    messages = [
        said("system", "Be brief."),
        said("user", None, "What?"),
        said("assistant", "Noise."),
    ]
    messages += [said("user", "And ", None, "?"), said("assistant", "More noise.")]
    whole = inputs(messages, pictures)
    labels = torch.full_like(whole["input_ids"], -100)
    for n in (2, 4):
        ends = inputs(messages[:n], pictures, True), inputs(messages[: n + 1], pictures)
        span = slice(*(end["input_ids"].shape[1] for end in ends))
        labels[:, span] = whole["input_ids"][:, span]

    for number, picture in enumerate(pictures):
        picture.save(tmp_path / f"{number}.png")
    table = write_jsonl(
        tmp_path / "a.jsonl", [{"messages": messages, "images": ["0.png", "1.png"]}]
    )
    base = shutil.copytree(smolvlm, tmp_path / "base")
    overrides = [source(table), f"model.init_from={base}", "data.workers=0", "log.every=1"]
    run = train(tmp_path / "run", *overrides, recipe="nanovlm/smolvlm", ranks=2)
    assert run.curve()[0] == pytest.approx(model(**whole, labels=labels).loss.item(), abs=1e-5)

    shutil.rmtree(base)
    assert len(train(run.path, *overrides, "train.epochs=2", recipe="nanovlm/smolvlm").metrics) == 2
    onward = train(
        tmp_path / "next", *overrides, f"model.init_from={run.path}", recipe="nanovlm/smolvlm"
    )
    assert onward.curve("tokens")[0] == labels.shape[1] and onward.curve()[0] < run.curve()[0]


def test_a_published_model_is_sampled_with_the_stock_greedy_tokens(tmp_path, smolvlm, stock):
    model, inputs, processor = stock
    noise((40, 25)).save(tmp_path / "a.png")
    prompt = inputs([said("user", None, "What?")], [noise((40, 25))], prompt=True)
    ends = processor.tokenizer.convert_tokens_to_ids(["<end_of_utterance>", "<|im_end|>"])
    unused_rows = list(range(len(processor.tokenizer), 320))
    ids = model.generate(
        **prompt, max_new_tokens=12, suppress_tokens=unused_rows, eos_token_id=ends
    )
    sample(smolvlm, ["What?"], tmp_path / "a.png", tmp_path / "out", None, ["sample.max_tokens=12"])
    expected = processor.decode(
        ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True
    ).strip()
    assert expected and (tmp_path / "out/0000.txt").read_bytes().decode() == expected


@pytest.fixture(scope="module")
def towers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("towers")
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    vision = sizes | {"image_size": 16, "patch_size": 4}
    text = sizes | {"vocab_size": 9, "bos_token_id": 1, "eos_token_id": 2}
    siglip = transformers.SiglipModel(
        transformers.SiglipConfig(text_config=text, vision_config=vision)
    )
    config = transformers.LlamaConfig(**sizes, vocab_size=257, max_position_embeddings=4096)
    llama = transformers.LlamaForCausalLM(config)
    siglip.save_pretrained(folder / "siglip")
    llama.save_pretrained(folder / "llama", max_shard_size="20KB")
    open_tokenizer("", "builtin").save_pretrained(folder / "llama")
    return siglip, llama, [f"model={{vision: {folder / 'siglip'}, language: {folder / 'llama'}}}"]


def test_backbones_load_and_the_vocabulary_grows(towers):
    siglip, llama, overrides = towers
    family = build_family(*overrides, recipe="nanovlm/tiny")
    model, pixels = starting_model(family), torch.rand(2, 3, 16, 16)
    torch.testing.assert_close(model.vision(pixels), siglip.vision_model(pixels).last_hidden_state)
    rows = model.language.lm_head.weight
    assert rows[:257].equal(llama.lm_head.weight) and rows[257:].std().item() == pytest.approx(
        0.02, rel=0.1
    )
    tokens = ["<|image|>", "<|global_image|>", "<row_1_col_1>", "<row_2_col_3>", "<row_8_col_8>"]
    assert family.chat.tokenizer.convert_tokens_to_ids(tokens) == [257, 258, 259, 269, 322]
    scratch = starting_model(
        build_family(*overrides, "model.pretrained=false", recipe="nanovlm/tiny")
    )
    assert not scratch.language.lm_head.weight[:257].equal(llama.lm_head.weight)


def test_the_wrong_kind_of_model_is_named(tmp_path, towers, smolvlm):
    llama = build_family(*towers[2], recipe="nanovlm/tiny").recipe.model.language.path
    for override, message in {
        f"model.init_from={llama}": "goes in model.vision.path or model.language.path",
        f"model.vision={llama}": "is a model of type 'llama'. Name a SigLIP",
        f"model.language={smolvlm}": "of type 'idefics3'. The language model must be one of",
        f"model.language={tmp_path}": "has no config.json",
        f"model.language={{path: {llama}, width: 8}}": "has its own width",
        "model.pixel_shuffle=3": "must divide the 4 patches",
        "images.max_side=40": "must be 1 to 8 times the model's tile of 32",
        "chat.max_tokens=9000": "at most 8,192 tokens",
    }.items():
        with pytest.raises(UserError, match=message):
            first_epoch(build_family(override, recipe="nanovlm/tiny"))
