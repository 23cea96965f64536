"""Every published record layout, and what becomes of those that cannot be used."""

import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from ds_train.families.unified.data.segments import Gap, Latents, VitImage
from tests.families.unified.helpers import small_family
from tests.helpers import image_bytes, write_tar
from tests.text_helpers import first_epoch, source, write_jsonl

COLORS = {(255, 0, 0): "red", (0, 0, 255): "blue", (255, 255, 255): "white"}
RED, BLUE, WHITE = (image_bytes(color=name) for name in COLORS.values())
TALK = [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "Red."}]
EDITED = "clean:red vit:red go noisy:blue"


def told(family, segments):
    """Such as `vit:red What? [Red.]`, where brackets hold what is learnt."""
    words = []
    for segment in segments:
        if isinstance(segment, VitImage | Latents):
            kind = "noisy" if segment.mode == "noise" else "clean"
            kind, held = (
                ("vit", segment) if isinstance(segment, VitImage) else (kind, segment.canvas)
            )
            words.append(f"{kind}:{COLORS[tuple(held.pixels[0, 0])]}")
        elif not isinstance(segment, Gap):
            text = family.vocabulary.decode(segment.ids)
            words.append(f"[{text}]" if len(segment.labels) else text)
    return " ".join(words)


def read(path, *overrides, **keys):
    settings = [source(path, **keys), "dropout={text: 0, vit: 0, latents: 0}", *overrides]
    family = small_family("bagel", *settings)
    samples, skipped = first_epoch(family)
    return [told(family, samples[key]) for key in sorted(samples)] + list(skipped.values())


def table(folder, *rows):
    parquet.write_table(pa.Table.from_pylist(list(rows)), folder / "rows.parquet")
    return folder / "rows.parquet"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"image": RED, "captions": json.dumps({"short": "a"})}, "a noisy:red"),
        ({"image": {"bytes": RED}, "caption": "[a]"}, "[a] noisy:red"),
        ({"image": {"bytes": RED}, "caption_long": "a", "caption_short": None}, "a noisy:red"),
        ({"image_list": [RED, BLUE], "instruction_list": [["go"]]}, EDITED),
        ({"src_img": RED, "edited_img": {"bytes": BLUE}, "edited_prompt_list": ["go"]}, EDITED),
        ({"images": [RED, BLUE], "instruction": "go"}, EDITED),
        ({"images": [RED, BLUE], "prompt": "go"}, EDITED),
        ({"image": RED, "edited_img": BLUE, "prompt": "go"}, EDITED),
        ({"image": RED, "caption": "", "caption_long": "a"}, "a noisy:red"),
        ({"images": [{"bytes": RED}], "conversations": TALK}, "vit:red What? [Red.]"),
        ({"image": RED, "conversations": [{"user": "Q", "assistant": "A"}]}, "vit:red Q [A]"),
        (
            {"images": [RED, BLUE], "texts": [{"user": "Q", "assistant": "A"}]},
            "vit:red vit:blue Q [A]",
        ),
        (
            {"record": json.dumps({"image": "a.jpg", "conversations": TALK}), "image_bytes": RED},
            "vit:red What? [Red.]",
        ),
        (
            {"system": "Be brief.", "question": "Is it?", "answer": "No"},
            "Be brief. Is it? [No]",
        ),
        ({"text": "Once <|im_end|> more"}, "[Once <|im_end|> more]"),
    ],
)
def test_table_layouts(tmp_path, row, expected):
    assert read(table(tmp_path, row)) == [expected]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"png": RED, "json": '{"prompt": "a"}'}, "a noisy:red"),
        ({"src_img.png": RED, "edited_img.png": BLUE, "txt": "\ufeffgo\r\n"}, EDITED),
        ({"image_1.png": RED, "output.png": BLUE, "txt": "go"}, EDITED),
        (
            {
                **{"image_2.png": RED, "image_1.png": WHITE, "output.png": BLUE},
                "txt": "see <img><|image_2|></img> go",
            },
            "clean:white vit:white see noisy:red " + EDITED,
        ),
        ({"json": '{"conversations": [{"user": "Q", "assistant": "A"}]}'}, "Q [A]"),
        ({"txt": "Once"}, "[Once]"),
        ({"1.png": BLUE, "0.png": RED, "txt": "go"}, EDITED),
        ({"input.png": RED, "output.png": BLUE, "txt": "go"}, EDITED),
        ({"png": RED, "mask.png": BLUE, "txt": "a"}, "a noisy:red"),
        (
            {"after.png": BLUE, "before.png": RED, "txt": "go"},
            "the order of its images (after.png, before.png) is unknown; number them, or name "
            "them src_img and edited_img",
        ),
        (
            {"mask.png": RED, "png": RED, "output.png": BLUE, "txt": "go"},
            "its inputs (mask.png, png) are not image_1, image_2 and so on",
        ),
    ],
)
def test_shard_layouts(tmp_path, files, expected):
    shard = write_tar(tmp_path / "a.tar", {f"k.{name}": data for name, data in files.items()})
    assert read(shard) == [expected]


def test_a_source_states_its_task_and_its_columns(tmp_path):
    path = table(tmp_path, {"image": RED, "caption": "a", "after": BLUE, "change": "go"})
    assert read(path, task="draw") == ["a noisy:red"]
    assert read(path, task="answer") == ["vit:red Describe the image. [a]"]
    assert read(path, "model.generation=false") == ["vit:red Describe the image. [a]"]
    columns = {"src_img": "image", "edited_img": "after", "instruction": "change"}
    assert read(path, columns=columns) == [EDITED]
    assert read(path, "model.understanding=false", columns=columns) == ["clean:red go noisy:blue"]


def test_mapped_columns_outrank_the_others(tmp_path):
    path = table(tmp_path, {"image": RED, "mine": "a", "response": "b"})
    assert read(path, columns={"caption": "mine"}) == ["a noisy:red"]
    path = table(tmp_path, {"images": [RED, BLUE], "mine": "go", "edited_prompt_list": ["no"]})
    assert read(path, columns={"instruction": "mine"}) == [EDITED]


def test_images_stand_where_they_are_marked_and_every_answer_is_learnt(tmp_path):
    said = ["A <image> and <image>?", "Yes", "Sure?", "No"]
    turns = [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(said)]
    path = table(tmp_path, {"image": [RED, BLUE], "conversations": turns})
    assert read(path) == ["A vit:red and vit:blue ? [Yes] Sure? [No]"]


def test_a_video_is_some_of_its_frames_in_order(tmp_path):
    (tmp_path / "clip").mkdir()
    for number in range(12):
        (tmp_path / f"clip/{number}.png").write_bytes([RED, WHITE, BLUE][number // 4])
    talk = [{"from": "human", "value": "<video>\nWhat?"}, TALK[1]]
    path = write_jsonl(tmp_path / "a.jsonl", [{"video": "clip", "conversations": talk}])
    assert read(path, "images.video_frames=[3, 3]") == ["vit:red vit:white vit:blue What? [Red.]"]


def test_edit_chains_take_one_or_two_steps_from_anywhere(tmp_path):
    row = {"image_list": [RED, BLUE, WHITE], "instruction_list": [["a"], ["b"]]}
    assert set(read(table(tmp_path, *[row] * 60))) == {
        "clean:red vit:red a noisy:blue",
        "clean:blue vit:blue b noisy:white",
        "clean:red vit:red a noisy:blue clean:blue vit:blue b noisy:white",
        "clean:red vit:red a. b. noisy:white",
    }


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"image": RED}, "no caption"),
        ({"image": b"junk", "caption": "a"}, "not readable"),
        ({"image_list": [RED], "instruction_list": [["a"]]}, "1 image(s) for 1 edit(s)"),
        ({"image_list": [RED, BLUE], "instruction_list": [[" "]]}, "blank"),
        ({"src_img": RED, "edited_img": BLUE}, "no instruction_list"),
        ({"image": [RED] * 3, "conversations": TALK * 2}, "marks 2 image(s)"),
        ({"input_ids": [1, 2]}, "token ids"),
        ({"img": "r.png", "text": "a"}, "its 'img' names an image"),
        ({"image": RED, "output": "b.png", "instruction": "a"}, "its 'output' names an image"),
        ({"conversations": TALK}, "marks <image> in its text, but has no image"),
        ({"image": RED, "captions": "['a', 'b"}, "not valid JSON"),
        ({"body": "a"}, "it has body"),
        ({"question": "a", "reply": "b"}, "it has question, reply"),
        ({"text": "a" * 99}, "101 tokens exceed chat.max_tokens"),
    ],
)
def test_what_cannot_be_used_is_named(tmp_path, row, reason):
    (found,) = read(table(tmp_path, row), "chat.max_tokens=100")
    assert reason in found


def test_a_cut_ends_with_something_to_learn(tmp_path):
    turns = [{"user": "Q", "assistant": "abc"}, {"user": "Q", "assistant": "defgh"}]
    path, cut = table(tmp_path, {"texts": turns}), "chat={too_long: cut, max_tokens: %d}"
    assert read(path, cut % 15) == ["Q [abc] Q [def]"]
    assert read(path, cut % 12) == ["Q [abc]"]
    assert "nothing of it" in read(path, cut % 4)[0]


@pytest.mark.parametrize(
    ("files", "keys", "expected"),
    [
        ({"good_image.png": BLUE, "bad_image.png": RED, "prompt.txt": "go"}, {}, "go noisy:blue"),
        ({"png": RED, "json": {"conversations": TALK}}, {"task": "draw"}, "Red. noisy:red"),
        (
            {"0.png": RED, "1.png": BLUE, "json": {"conversations": TALK}},
            {},
            "vit:red vit:blue What? [Red.]",
        ),
    ],
)
def test_llada_os_shards(tmp_path, files, keys, expected):
    members = {f"a.{k}": json.dumps(v) if isinstance(v, dict) else v for k, v in files.items()}
    assert read(write_tar(tmp_path / "a.tar", members), **keys) == [expected]
