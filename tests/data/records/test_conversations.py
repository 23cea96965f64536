import json

import pytest

from ds_train.data.records.conversations import read_conversation
from ds_train.errors import SkipSample
from ds_train.recipe.family_schema import ChatSection

USER, ASSISTANT = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}


def read(record, images=0, **settings):
    found = read_conversation(
        {"json": json.dumps(record).encode()}, ChatSection(**settings), images
    )
    return [message[:2] for message in found] if isinstance(found, list) else found


def llava(question):
    return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": "A"}]}


@pytest.mark.parametrize("images", [0, 1])
@pytest.mark.parametrize(
    "record",
    [
        {"messages": [USER, ASSISTANT], "question": None},
        {"messages": [USER, ASSISTANT, USER]},
        {"messages": json.dumps([USER, ASSISTANT])},
        {"messages": {"role": ["user", "assistant"], "content": ["Q", "A"]}},
        {"messages": [{"role": "User", "content": [{"type": "text", "text": "Q"}]}, ASSISTANT]},
        llava("Q"),
        {"texts": [{"user": "Q", "assistant": "A", "source": "x"}]},
        {"question": "Q", "answer": "A"},
        {"prompt": "Q", "completion": "A"},
        {"prompt": [USER], "completion": [ASSISTANT]},
        {"instruction": "Q", "input": "", "output": "A"},
    ],
)
def test_every_layout_gives_the_same_messages(record, images):
    assert read(record, images) == [("user", "<image>" * images + "Q"), ("assistant", "A")]


@pytest.mark.parametrize(
    "record",
    [
        llava("<image>\nQ"),
        llava("Q\n<image>"),
        {"question": "<image>\r\nQ", "answer": "A"},
        {"texts": [{"user": "Q<image>", "assistant": "A"}]},
        {"messages": [{"role": "user", "content": [{"type": "image"}, "Q"]}, ASSISTANT]},
        {"answer": "A"},
        {"captions": ["A", "B"]},
    ],
)
def test_every_way_to_mark_an_image_gives_the_same_messages(record):
    assert read(record, 1, question="Q") == [("user", "<image>Q"), ("assistant", "A")]


def test_marked_images_stay_in_their_turns():
    turns = [USER | {"content": "a<image>b"}, ASSISTANT, USER | {"content": "<image>c"}, ASSISTANT]
    assert [content for _, content in read({"messages": turns}, 2)[::2]] == [
        "a<image>b",
        "<image>c",
    ]


def test_numbers_system_columns_and_alpaca_inputs():
    record = {"system": "S", "instruction": "Add", "input": "1 2", "output": 3}
    assert read(record) == [("system", "S"), ("user", "Add\n\n1 2"), ("assistant", "3")]
    record = {"instruction": "Sum up", "context": "Text", "response": "T", "history": [["Q", "A"]]}
    assert [content for _, content in read(record)] == ["Q", "A", "Sum up\n\nText", "T"]


def test_poorly_rated_turns_are_dropped_and_the_image_moves_on():
    record = {"texts": [{"user": f"Q{n}", "assistant": f"A{n}"} for n in range(4)]}
    record |= {"relevance_ratings": [2, 3, None, 5], "formatting_ratings": [5, 5, 5, 1]}
    kept = read(record, 1, min_ratings={"relevance": 3, "formatting": 2, "visual_dependency": 4})
    assert [content for _, content in kept] == ["<image>Q1", "A1", "Q2", "A2"]
    with pytest.raises(SkipSample, match="every turn is rated below"):
        read(record, min_ratings={"formatting": 6})


@pytest.mark.parametrize(
    ("more", "supervised"),
    [
        ({}, [1, 1, 1]),
        ({"labels": [-100, 6, -100]}, [0, 1, 0]),
        ({"completion_mask": [0, 1, 1]}, [0, 1, 1]),
        ({"prompt_lengths": 2}, [0, 0, 1]),
        ({"prompt_length": "1", "attention_mask": [1, 1, 0]}, [0, 1]),
    ],
)
def test_ready_made_ids(more, supervised):
    tokens = read({"input_ids": [5, 6, 7], **more})
    assert (tokens.ids.tolist(), tokens.supervised.tolist()) == (
        [5, 6, 7][: len(supervised)],
        supervised,
    )


@pytest.mark.parametrize(
    ("record", "images", "reason"),
    [
        ({"task": "Q", "solution": "A"}, 0, "it has task, solution; .* 'columns'"),
        ({"question": "Q", "answer": None}, 0, "a question, but nothing under answer"),
        ({"question": None, "answer": "A"}, 0, "an answer, but nothing under question"),
        ({"question": "Q", "answer": " "}, 0, "no answer"),
        ({"question": "Q", "answer": ["A", "B"]}, 0, "not text"),
        ({"question": "\ud83d", "answer": "A"}, 0, "not valid Unicode"),
        ({"question": "Q", "answer": float("nan")}, 0, "a question, but nothing"),
        ({"messages": [USER, ASSISTANT, USER, ASSISTANT | {"content": ""}]}, 0, "an empty one"),
        ({"messages": [USER, ASSISTANT | {"weight": 0}]}, 0, "marked as context"),
        (llava("<video>") | {"video": "a.mp4"}, 0, "it has video"),
        ({"messages": [USER]}, 0, "no answer"),
        ({"messages": "hello"}, 0, "text, not a list"),
        ({"messages": ["hello"]}, 0, "not a list of objects"),
        ({"messages": [USER | {"role": "robot"}, ASSISTANT]}, 0, "the role 'robot'"),
        ({"messages": [USER, ASSISTANT | {"tool_calls": [{}]}]}, 0, "tool calls"),
        ({"messages": [USER | {"content": [{"type": "image"}]}, ASSISTANT]}, 0, "has none"),
        ({"messages": [USER | {"content": [{"type": "video"}]}, ASSISTANT]}, 0, "'video'"),
        ({"messages": [USER, ASSISTANT | {"content": "<image>"}]}, 1, "outside the user's"),
        (llava("<image><image>"), 1, "marks 2 image.* but has 1"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, 0, "the id at that place"),
        ({"input_ids": [1.5]}, 0, "whole numbers"),
    ],
)
def test_malformed_records_are_skipped_with_the_reason(record, images, reason):
    with pytest.raises(SkipSample, match=reason):
        read(record, images)
