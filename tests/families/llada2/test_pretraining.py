"""Plain text, the 1/t weighting, the schedule of block sizes, and noise on the mask's embedding."""

import itertools
import random
import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

from ds_train.checkpoint.migrate import with_former_behaviour
from ds_train.data.dataset import open_sources, visits_in_order
from ds_train.data.planner import plan_in_order
from ds_train.data.sources.text_files import ROW_CHARACTERS
from ds_train.errors import UserError
from ds_train.families import load_family
from tests.helpers import (
    assert_same_state,
    build_family,
    build_planner,
    train,
    write_files,
    write_tar,
    zero_config,
)
from tests.servers import serving
from tests.text_helpers import first_epoch, source, starting_model, write_jsonl

WORDS = [
    "the",
    "cat",
    "naïve",
    "日本語",
    "🙂",
    "<|im_end|>",
    "<|mask|>",
    "\n",
    "\n\n",
    "  ",
    "x" * 40,
]


def prose(count, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=count)) + "."


def llada2(path, *overrides, **keys):
    return build_family(source(path, **keys), *overrides, recipe="llada2/tiny")


def pieces_of(family, sources=None):
    sources = sources or open_sources(family.recipe.data, measurer=family)
    (plan,) = plan_in_order(visits_in_order(sources), family.cost, 10**9)
    examples = [family.encode(visit.read()) for visit in plan.visits]
    assert [len(each.noised.ids) for each in examples] == [cost.tokens for cost in plan.costs]
    return examples


def text_of(family, examples):
    ids = [number for each in examples for number in each.noised.ids[1 : each.fill_start]]
    assert {*ids}.isdisjoint(family.chat.template.control_tokens.values()), "text stays text"
    return family.chat.tokenizer.decode(ids)


@pytest.mark.parametrize("seed", range(8))
def test_a_document_is_split_and_nothing_is_lost(tmp_path, seed):
    merges = ByteLevelBPETokenizer(trim_offsets=seed % 4 == 1)
    merges.train_from_iterator([prose(500)], 300, show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=merges._tokenizer, eos_token="<|im_end|>")
    tokenizer.save_pretrained(tmp_path / "bpe")
    text, limit = prose([1, 9, 80, 300][seed // 2], seed), 17 + 3 * seed
    own = [f"chat.max_tokens={limit}", *[f"model.tokenizer={tmp_path / 'bpe'}"] * (seed % 2)]
    family = llada2(write_jsonl(tmp_path / "a.jsonl", [{"text": text}]), *own)
    *earlier, last = examples = pieces_of(family)
    assert text_of(family, examples) == text
    assert all(len(each.noised.ids) <= limit and each.maskable[1:].all() for each in examples)
    assert all(each.fill_start == len(each.noised.ids) for each in earlier), "no end after a cut"
    assert {*last.noised.ids[last.fill_start :]} == {family.chat.tokenizer.eos_token_id}


def test_text_files_as_people_save_them(tmp_path):
    book = prose(ROW_CHARACTERS // 2)
    saved = {"plain/a.txt": book, "windows/deep/A.TXT": "\ufeff" + book.replace("\n", "\r\n")}
    write_files(tmp_path, saved | {"wide/a.txt": book.encode("utf-16")})
    write_tar(tmp_path / "a.tar", {"a.txt": book})
    for name in ("plain", "plain/a.txt", "plain/*.txt", "windows", "wide", "a.tar"):
        family = llada2(tmp_path / name, encoding="utf-16" if name == "wide" else None)
        examples = pieces_of(family)
        assert text_of(family, examples) == book
        assert sum(each.fill_start < len(each.noised.ids) for each in examples) == 1
    with pytest.raises(UserError, match=r"a\.txt: this is not UTF-8 text"):
        pieces_of(llada2(tmp_path / "wide"))


def test_an_epoch_takes_each_piece_once_and_a_holdout_whole_documents(tmp_path):
    table = write_jsonl(tmp_path / "a.jsonl", [{"text": prose(30, n)} for n in range(20)])
    family = llada2(table, "chat.max_tokens=32", "train={epochs: 1, batch_size: 7}", holdout=0.3)
    planner, (own,) = build_planner(family), open_sources(family.recipe.data, measurer=family)
    seen = [(visit.key, visit.piece) for plan in planner.steps((0,)) for visit in plan.visits]
    held_out = [(v.key, v.piece) for v in visits_in_order([replace(own, shards=own.held_out)])]
    assert (
        len({*seen, *held_out})
        == len(seen + held_out)
        == len(pieces_of(llada2(table, "chat.max_tokens=32")))
    )
    assert held_out and dict(seen).keys().isdisjoint(dict(held_out))


def test_a_streamed_document_brings_all_its_pieces(tmp_path):
    texts = [prose(30, number) for number in range(3)]
    parquet.write_table(pa.table({"text": texts}), tmp_path / "a.parquet")
    with serving(tmp_path) as server:
        family = llada2(f"{server.url}/a.parquet", "chat.max_tokens=32", "train.batch_size=1")
        assert text_of(family, pieces_of(family)) == "".join(texts)
        steps = itertools.islice(build_planner(family).steps((0,)), len(texts))
        learned = [text_of(family, [family.encode(v.read()) for v in s.visits]) for s in steps]
    assert sorted(learned) == sorted(texts)


def test_what_is_no_plain_text_is_not_learned_as_one(tmp_path):
    records = [{"text": " "}, {"text": "a", "audio": "a.wav"}, {"text": "a", "question": "b"}]
    records += [{"text": "a", "chosen": "b", "rejected": "c"}, {"text": "kept"}]
    family = llada2(write_jsonl(tmp_path / "a.jsonl", records))
    assert list(first_epoch(family)[0]) == ["line 5"]
    assert not first_epoch(load_family(with_former_behaviour(family.recipe, 5)))[0]


@pytest.mark.parametrize("complementary", [False, True])
def test_the_weighted_loss_is_a_bound_per_token(tmp_path, complementary):
    """Every token costs a uniform model the same, so the bound is that, whatever was masked."""
    table = write_jsonl(tmp_path / "a.jsonl", [{"text": prose(8, n)} for n in range(300)])
    keys = f"weighting: inverse_rate, complementary: {complementary}, noise: [0.1, 0.9]"
    family = llada2(table, f"diffusion={{{keys}}}", "model={layers: 1, width: 8}")
    model, examples = starting_model(family, scale=0), pieces_of(family)
    batch = family.collate(examples)
    counts, sums = family.counts(batch), family.losses(model, batch).sums
    assert counts["answer"] == sum(each.fill_start - 1 for each in examples)
    uniform = np.log(family.config.vocab_size)
    assert sums["answer"].item() / counts["answer"] == pytest.approx(uniform, rel=0.03)


def test_noise_on_the_mask_tames_the_gradient_of_a_zero_embedding(tmp_path):
    table = write_jsonl(tmp_path / "a.jsonl", [{"text": prose(9)}])
    norms = []
    for step in (0, 5):
        family = llada2(table, "diffusion={mask_noise: 0.02, mask_noise_steps: 5}")
        model, visit = (
            starting_model(family),
            next(build_planner(family).steps((0,), step)).visits[0],
        )
        model.embed_tokens.weight.data[family.diffusion.mask_id] = 0
        batch = family.collate([family.encode(visit.read())])
        assert (batch.mask_noise is None) == (step == 5)
        family.losses(model, batch).sums["answer"].backward()
        norms.append(model.embed_tokens.weight.grad[family.diffusion.mask_id].norm())
    assert norms[0] < norms[1] / 2


SCHEDULE = "diffusion.block_schedule=[{block_size: 1, steps: 2}, {block_size: 32, steps: 2}]"


def test_each_step_has_its_block_size_and_validation_the_last(tmp_path):
    table = write_jsonl(tmp_path / "a.jsonl", [{"text": "a" * 30}])
    family = llada2(table, SCHEDULE, "train.batch_size=1")
    plans = build_planner(family).steps((0,))
    examples = [family.encode(next(plans).visits[0].read()) for _ in range(5)] + pieces_of(family)
    assert [len(family.collate([each]).pack.ids) for each in examples] == [62, 62, 32, 32, 60, 60]


@pytest.mark.timeout(200)
def test_a_run_resumes_across_a_change_of_block_size(tmp_path):
    write_files(tmp_path, {f"texts/{n}.txt": prose(20, n) for n in range(5)})
    settings = [source(tmp_path / "texts"), SCHEDULE, "model.size=tiny", "model.backbone=null"]
    settings += [
        "chat.max_tokens=32",
        "train={steps: 6, batch_tokens: 128}",
        "diffusion.block_size=4",
    ]
    settings += ["optimizer.eps=1e-5", "checkpoint={every: 1, keep: null}", "log.every=1"]
    whole = train(tmp_path / "whole", *settings, recipe="llada2/convert")

    def resumed(name, *layout, ranks=1):
        later = shutil.ignore_patterns("step-0000000[2-6]")
        path = shutil.copytree(whole.path, tmp_path / name, ignore=later)
        return train(path, *settings, *layout, ranks=ranks, recipe="llada2/convert")

    assert_same_state(resumed("again"), whole, ["weights", "exp_avg"])
    two = resumed("two", zero_config(tmp_path), "train.micro_batch_tokens=40", ranks=2)
    np.testing.assert_allclose(two.curve(), whole.curve(), rtol=1e-4)
