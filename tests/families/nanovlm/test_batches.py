import numpy as np
import pytest
import torch
from PIL import Image

from ds_train.data.records.conversations import Tokens
from ds_train.families.nanovlm.tiling import NanoVlmTiling
from ds_train.generation.decoder_passes import serve_tokens
from ds_train.generation.next_token import causal_feed, decode_tokens
from ds_train.objectives.next_token import causal_pack
from ds_train.recipe.family_schema import TextSampleSection
from tests.helpers import build_family, decoded, image_bytes, write_tar
from tests.text_helpers import (
    CPU,
    first_epoch,
    source,
    starting_model,
    write_conversations,
    write_jsonl,
)

TILE = "<|image|>" * 4


def encode(folder, records, *overrides):
    for name, size in (("small.png", (32, 32)), ("wide.png", (64, 20))):
        (folder / name).write_bytes(image_bytes(size))
    table = write_jsonl(folder / "a.jsonl", records)
    family = build_family(source(table), "images.max_side=64", *overrides, recipe="nanovlm/tiny")
    return family, *first_epoch(family)


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("size", "enlarge", "tiles", "tokens"),
    [
        ((100, 100), True, 17, 1105),
        ((640, 480), True, 13, 845),
        ((640, 480), False, 5, 325),
        ((512, 9), False, 1, 65),
    ],
)
def test_the_published_tile_and_token_counts(size, enlarge, tiles, tokens):
    format = NanoVlmTiling(512, 2048, enlarge)
    (text,) = format.image_texts([format.grid(size)])
    assert len(format.tiles(Image.new("RGB", size))) == format.num_tiles(format.grid(size)) == tiles
    assert text.count("<") + 63 * text.count("<|image|>") == tokens


def test_the_global_view_comes_first_and_tiles_run_row_by_row():
    shades = np.arange(6, dtype=np.uint8).reshape(2, 3) * 40
    picture = Image.fromarray(shades.repeat(8, 0).repeat(8, 1)).convert("RGB")
    whole, *tiles = NanoVlmTiling(8, 24, enlarge=False).tiles(picture)
    assert [tile.mean() for tile in tiles] == shades.flatten().tolist()
    assert (whole[0, 0, 0], whole[-1, -1, 0]) == (0, 200)
    plain = NanoVlmTiling(8, 24, enlarge=False, has_global_view=False)
    assert len(plain.tiles(picture)) == 6 and plain.image_texts([(1, 1)]) == [
        "<row_1_col_1><|image|>"
    ]


def test_the_text_and_the_labels_of_every_assistant_turn(tmp_path):
    record = {
        "messages": turns("What?", "Red.", "Sure?", "Yes."),
        "images": ["small.png", "wide.png"],
    }
    family, encoded, _ = encode(tmp_path, [record])
    (ids, supervised), tiles = encoded["line 1"]
    decode = family.chat.tokenizer.decode
    assert len(tiles) == 4
    assert decode(ids) == (
        f"<|im_start|>user\n<image: 0><|global_image|>{TILE}<image: 1><|global_image|>{TILE}"
        f"<row_1_col_1>{TILE}<row_1_col_2>{TILE}What?<|im_end|>\n<|im_start|>assistant\nRed.<|im_end|>\n"
        "<|im_start|>user\nSure?<|im_end|>\n<|im_start|>assistant\nYes.<|im_end|>\n"
    )
    assert decode(ids[supervised]) == "Red.<|im_end|>\nYes.<|im_end|>\n"


def test_a_cut_never_falls_inside_an_image(tmp_path):
    record = {
        "messages": turns("<image>a", "bb", "<image>c", "dddd"),
        "images": ["small.png", "wide.png"],
    }
    whole = encode(tmp_path, [record])[1]["line 1"].tokens.ids
    outcomes = set()
    for limit in range(30, len(whole) + 2, 4):
        family, encoded, skipped = encode(
            tmp_path, [record], f"chat={{max_tokens: {limit}, too_long: cut}}"
        )
        if skipped:
            assert "question alone fills" in skipped["line 1"]
            continue
        (ids, supervised), tiles = encoded["line 1"]
        assert len(ids) <= limit and supervised[-1] and (ids == whole[: len(ids)]).all()
        assert (ids == family.batches.placeholder_id).sum() == 4 * len(tiles)
        outcomes.add(len(tiles))
    assert outcomes == {1, 4}


def test_unusable_samples_are_skipped_by_name(tmp_path):
    records = {
        "its 121 tokens exceed chat.max_tokens (100)": {"question": "q" * 99, "answer": "a"},
        "its 5 images are more than": {"images": ["small.png"] * 5, "answer": "a"},
        "marks 1 image(s) in its text, but has 0": {"question": "<image>\nq", "answer": "a"},
        "larger than data.max_pixels": {"image": "wide.png", "answer": "a"},
        "ids outside the tokenizer": {"input_ids": [1, 9999]},
        "room for 0 tiles, not 1": {"input_ids": [1, 2], "image": "small.png"},
        "no token to learn": {"input_ids": []},
        "opens with an answer": {"messages": turns("q", "a")[1:]},
    }
    _, _, skipped = encode(
        tmp_path, records.values(), "chat.max_tokens=100", "data.max_pixels=1024"
    )
    for number, reason in enumerate(records, start=1):
        assert reason in skipped[f"line {number}"]


def test_ready_made_ids_and_shards_give_what_a_table_gives(tmp_path):
    record = {"question": "q", "answer": "a", "images": ["small.png", "wide.png"]}
    (ids, supervised), tiles = encode(tmp_path, [record])[1]["line 1"]
    ready = record | {"input_ids": ids.tolist(), "labels": np.where(supervised, ids, -100).tolist()}
    files = {"a.10.png": image_bytes((64, 20)), "a.2.png": image_bytes((32, 32))}
    shard = write_tar(tmp_path / "0.tar", files | {"a.json": '{"question": "q", "answer": "a"}'})
    for other in (
        encode(tmp_path, [ready])[1]["line 1"],
        encode(tmp_path, [], source(shard))[1]["a"],
    ):
        np.testing.assert_equal(tuple(other), ((ids, supervised), tiles))


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    table = write_conversations(tmp_path_factory.mktemp("talk"), 12, with_images=True)
    overrides = ["model.vision={patch_size: 2, tile_size: 8}", "images.max_side=24"]
    family = build_family(source(table), *overrides, recipe="nanovlm/tiny")
    return (
        family,
        starting_model(family, scale=5).requires_grad_(False),
        list(first_epoch(family)[0].values()),
    )


@pytest.mark.parametrize("seed", range(6))
def test_changing_one_sample_changes_no_others_logits(mixed, seed):
    family, model, examples = mixed

    def logits(numbers):
        batch = family.prepare(family.collate([examples[number] for number in numbers]))
        values = model(batch.pack._replace(targets=None), batch.tiles)
        return [values[batch.sample_of_output == place] for place in range(len(numbers))]

    *kept, old, new = np.random.default_rng(seed).permutation(12)[:6]
    before, after = logits([old, *kept])[1:], logits([new, *kept])[1:]
    torch.testing.assert_close(after, before, atol=1e-4, rtol=0)
    torch.testing.assert_close(after, [logits([number])[0] for number in kept], atol=1e-4, rtol=0)


def test_cached_generation_equals_a_whole_pass_and_stops_at_the_end_token(mixed):
    decoder, settings, sizes = mixed[1].language, TextSampleSection(max_tokens=10), []

    def predict(pack):
        sizes.append(len(pack.ids))
        return decoder(pack)

    def write(end_ids):
        decoding = decode_tokens(causal_feed(), [5, 6, 7], end_ids, settings, 0)
        return decoded(decoding, lambda requests: serve_tokens(predict, requests, CPU))

    written = write(())
    pack = causal_pack([Tokens(np.array([5, 6, 7, *written]), np.arange(13) >= 3)])
    assert decoder(pack).is_correct.all() and sizes == [3] + [1] * 9
    assert write({written[4]}) == written[: written.index(written[4])]
    assert mixed[0].batches.end_ids == {mixed[0].chat.tokenizer.convert_tokens_to_ids("<|im_end|>")}
