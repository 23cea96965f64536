"""Preference pairs, as other tools' datasets have them."""

import json

import datasets
import pytest

from ds_train.commands.train.preflight import preflight
from ds_train.data.preferences import sides
from ds_train.data.records.captions import DEFAULT_FIELDS, find_captions
from ds_train.data.records.conversations import read_conversation
from ds_train.data.records.images import decode_image, main_image
from ds_train.errors import FilteredOut, SkipSample, UserError
from ds_train.recipe.family_schema import ChatSection
from tests.helpers import (
    build_family,
    build_planner,
    image_bytes,
    visits_of,
    write_files,
    write_tar,
)

PIXELS = 10**6
RED, BLUE = image_bytes((16, 16)), image_bytes((32, 16), color="blue")


def said(*texts, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, (roles[n % 2], text), strict=True)) for n, text in enumerate(texts)]


def sharegpt(*texts):
    return said(*texts, keys=("from", "value"), roles=("human", "gpt"))


def sides_of(tmp_path, record, **keys):
    (tmp_path / "pairs.jsonl").write_text(json.dumps(record))
    (visit,) = visits_of(tmp_path / "pairs.jsonl", **keys)
    return sides(visit.read(), PIXELS)


def conversations_of(both):
    read = (read_conversation(side.files, ChatSection(), 0) for side in both)
    return [[(m.role, m.content, m.is_target) for m in messages] for messages in read]


GOOD, BAD = said("Q", "good"), said("Q", "bad")
ONE_TURN = {
    "TRL, standard": {"prompt": "Q", "chosen": "good", "rejected": "bad"},
    "TRL, conversational": {"prompt": GOOD[:1], "chosen": GOOD[1:], "rejected": BAD[1:]},
    "TRL, implicit prompt": {"chosen": GOOD, "rejected": BAD},
    "UltraFeedback": {"prompt": "Q", "chosen": GOOD, "rejected": BAD, "messages": GOOD},
    "Orca": {"system": "", "question": "Q", "chosen": "good", "rejected": "bad"},
    "Alpaca": {"instruction": "Q", "input": "", "output": "x", "chosen": "good", "rejected": "bad"},
    "Argilla": {"instruction": "Q", "chosen_response": "good", "rejected_response": "bad"},
    "ShareGPT": {
        "conversations": sharegpt("Q"),
        "chosen": sharegpt("Q", "good")[1],
        "rejected": sharegpt("Q", "bad")[1],
    },
    "ms-swift": {"messages": GOOD, "rejected_response": "bad"},
    "ms-swift, whole": {"messages": GOOD, "rejected_messages": BAD},
    "a copy of one side": {"messages": BAD, "chosen": "good", "rejected": "bad"},
    "HH": {
        k: f"\n\nHuman: Q\n\nAssistant: {v}" for k, v in [("chosen", "good"), ("rejected", "bad")]
    },
    "a CSV file's cells": {"chosen": json.dumps(GOOD), "rejected": str(BAD)},
}


@pytest.mark.parametrize("name", ONE_TURN)
def test_every_form_gives_the_same_two_conversations(tmp_path, name):
    assert conversations_of(sides_of(tmp_path, ONE_TURN[name])) == [
        [("user", "Q", False), ("assistant", answer, True)] for answer in ("good", "bad")
    ]


def test_the_answers_that_both_share_are_only_context(tmp_path):
    record = {"chosen": said("1", "2", "3", "good"), "rejected": said("1", "2", "3", "bad")}
    for messages in conversations_of(sides_of(tmp_path, record)):
        assert [is_target for *_, is_target in messages] == [False, False, False, True]


def test_other_columns_can_be_named_even_the_other_way_round(tmp_path):
    record = {"q": "Q", "chosen": 0, "rejected": "see a b.png"}
    columns = {"prompt": "q", "chosen": "rejected", "rejected": "chosen"}
    found = conversations_of(sides_of(tmp_path, record, columns=columns))
    assert [messages[-1][1] for messages in found] == ["see a b.png", "0"]


@pytest.mark.parametrize(
    ("record", "kind", "reason"),
    [
        ({"prompt": "Q", "chosen": "same", "rejected": "same"}, FilteredOut, "are the same"),
        ({"prompt": "Q", "chosen": "good"}, SkipSample, "lacks a 'chosen' or a 'rejected'"),
        ({"prompt": "Q", "answer": "A", "rejected": False}, SkipSample, "lacks a 'chosen'"),
        ({"chosen": GOOD, "rejected": said("other", "bad")}, SkipSample, "the same prompt"),
        ({"chosen": GOOD[:1], "rejected": said("R")}, SkipSample, "the same prompt"),
    ],
)
def test_what_is_no_pair_is_skipped(tmp_path, record, kind, reason):
    with pytest.raises(kind, match=reason):
        sides_of(tmp_path, record)


def image_sources(folder):
    features = {"chosen": datasets.Image(), "rejected": datasets.Image()}
    cells = {"chosen": [{"bytes": RED}], "rejected": [{"bytes": BLUE}], "prompt": ["a cat"]}
    features = datasets.Features(features | {"prompt": datasets.Value("string")})
    datasets.Dataset.from_dict(cells, features).to_parquet(folder / "hub.parquet")
    picks = {"jpg_0": [BLUE], "jpg_1": [RED], "label_0": [0.0], "caption": ["a cat"]}
    datasets.Dataset.from_dict(picks).to_parquet(folder / "pick.parquet")
    images = {"chosen/a.png": RED, "rejected/a.jpg": BLUE}
    row = json.dumps({"prompt": "a cat", "chosen": "chosen/a.png", "rejected": "rejected/a.jpg"})
    return [
        folder / "hub.parquet",
        folder / "pick.parquet",
        write_files(folder / "beside", images | {"chosen/a.txt": "a cat"}),
        write_files(folder / "above", images | {"a.txt": "a cat"}),
        write_files(folder / "apart", images | {"prompts/a.txt": "a cat"}),
        write_files(folder / "listed", images | {"metadata.jsonl": row}),
        folder / "listed/metadata.jsonl",
        write_tar(
            folder / "a.tar", {"a.chosen.png": RED, "a.rejected.png": BLUE, "a.txt": "a cat"}
        ),
    ]


def test_image_pairs_in_columns_folders_and_shards(tmp_path):
    for source in image_sources(tmp_path):
        (visit,) = visits_of(source)
        found = []
        for side in sides(visit.read(), PIXELS):
            field = main_image(side.visit.members, PIXELS)
            assert side.visit.members[field].width == 16, "both take the chosen one's bucket"
            assert find_captions(side.files, DEFAULT_FIELDS)[1] == ["a cat"], source
            found.append(decode_image(side.files[field]).getpixel((0, 0)))
        assert found == [(255, 0, 0), (0, 0, 255)], source


def skips_of(recipe, source, *overrides):
    family = build_family(f"data.sources=[{source}]", *overrides, recipe=recipe)
    return [skip.reason for skip in build_planner(family).survey(9).skipped]


@pytest.mark.parametrize("recipe", ["lumina/tiny", "bagel/tiny"])
def test_without_the_section_image_pairs_are_refused_with_that_advice(tmp_path, recipe):
    for source in image_sources(tmp_path):
        (reason,) = skips_of(recipe, source)
        assert "give the recipe a 'preference' section" in reason
        assert not skips_of(recipe, source, "preference={}")


def test_and_so_are_pairs_of_answers(tmp_path):
    for name, record in ONE_TURN.items():
        (source := tmp_path / f"{len(name)}.jsonl").write_text(json.dumps(record))
        for recipe in ("llada2/tiny", "bagel/tiny"):
            (reason,) = skips_of(recipe, source)
            assert "give the recipe a 'preference' section" in reason, (name, recipe)


def test_answers_rank_no_image(tmp_path):
    record = json.dumps(ONE_TURN["TRL, standard"])
    source = write_tar(tmp_path / "a.tar", {"a.png": RED, "a.json": record})
    drawn = f"{{path: {source}, task: draw}}"
    for recipe, own in (("lumina/tiny", source), ("bagel/tiny", drawn)):
        assert "are texts" in skips_of(recipe, own, "preference={}")[0]


def test_an_image_without_its_twin_is_named(tmp_path):
    files = {f"{side}/{n}.png": RED for side in ("chosen", "rejected") for n in "ab"}
    folder = write_files(tmp_path, files | {"chosen/c.png": RED})
    problems = {v.key: v.problem for v in visits_of(folder, default_caption="a cat")}
    assert [key for key, problem in problems.items() if problem] == ["chosen/c.png"]
    with pytest.raises(UserError, match="holds no preference pairs"):
        visits_of(folder / "chosen", layout="preferences")


@pytest.mark.parametrize(
    ("chosen", "rejected"), [("chosen", "rejected"), ("pets/Chosen", "pets/Rejected")]
)
def test_a_run_that_read_the_folders_as_any_others_goes_on_so(tmp_path, chosen, rejected):
    folder = write_files(tmp_path / "data", {f"{chosen}/a.png": RED, f"{rejected}/a.png": BLUE})
    write_files(tmp_path, {"old/checkpoints/step-00000001/manifest.json": '{"defaults": 5}'})
    for run, layout in (("old", "folders"), ("new", "auto")):
        recipe, _ = preflight(
            "lumina/tiny", [f"data.sources=[{folder}]", f"run.dir={tmp_path / run}"]
        )
        assert recipe.data.sources[0].layout == layout
