import json

import numpy as np
import pytest
from PIL import Image

from ds_train.commands.inference import listing
from ds_train.errors import UserError
from tests.commands.inference.helpers import BAGEL, LLADA2, LUMINA, MODUS, NANOVLM, run
from tests.helpers import export, image_bytes, read_lines, write_files
from tests.text_helpers import write_jsonl

QUICK = ["sample={steps: 2, size: 8}"]
SAMPLED = ["sample={max_tokens: 6, temperature: 1}"]
TOOL = {"type": "function", "function": {"name": "add", "parameters": {}}}


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def listed(folder):
    return read_lines(folder / "prompts.jsonl")


def said(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


def test_a_source_is_answered_in_order_with_all_its_inputs(tmp_path):
    write_files(tmp_path, {"a.png": image_bytes(), "b.png": image_bytes(color="blue")})
    records = [
        {"question": "Which?", "images": ["a.png", "b.png"], "answer": "not shown"},
        {"messages": said("a", "b", "c", "not shown"), "system": "Own."},
        {"messages": said("no answer yet")},
        {"question": "Which?", "image": "gone.png"},
        {"messages": said("a"), "tools": [TOOL]},
    ]
    source = write_jsonl(tmp_path / "in.jsonl", records)
    with pytest.raises(UserError, match="2 of 5 samples were skipped"):
        run(
            "sample",
            NANOVLM,
            "--input",
            source,
            "--system",
            "Mine.",
            *SAMPLED,
            "data.max_skipped=0.3",
        )
    first, second, third = lines = listed(tmp_path / "samples")
    assert [line["key"] for line in lines] == ["line 1", "line 2", "line 3"]
    assert [line["system"] for line in lines] == ["Mine.", "Own.", "Mine."]
    assert len(first["images"]) == 2 and "not shown" not in json.dumps(lines)
    assert second["messages"][1:] == said("a", "b", "c") and third["seed"] == 0
    assert third["checkpoint"] == str(NANOVLM / "checkpoints/step-00000002")
    gone, tools = read_lines(tmp_path / "samples/skipped.jsonl")
    assert "gone.png" in gone["reason"] and "leaves out its tools" in tools["reason"]

    typed = ["--prompt", "Which?", "--system", "Mine.", "--out", "typed", *SAMPLED]
    run("sample", NANOVLM, *typed, "--image", "a.png", "--image", "b.png")
    (line,) = listed(tmp_path / "typed")
    assert (line["answer"], line["images"]) == (first["answer"], ["a.png", "b.png"])
    assert (tmp_path / "typed" / line["file"]).read_bytes().decode() == line["answer"]


def test_each_image_has_a_seed_that_makes_it_again(tmp_path):
    (tmp_path / "in.txt").write_bytes("\ufeffa\r\n\r\nb é\r\na\r\n".encode())
    run("sample", LUMINA, "--input", "in.txt", "--count", 2, "--seed", 5, *QUICK)
    lines = listed(tmp_path / "samples")
    assert [(line["prompt"], line["seed"]) for line in lines] == [
        *[("a", 5), ("a", 6), ("b é", 5), ("b é", 6), ("a", 7), ("a", 8)]
    ]
    run("sample", LUMINA, "--prompt", "b é", "--seed", 6, *QUICK)
    images = [np.asarray(Image.open(tmp_path / f"samples/000{n}.png"), int) for n in range(7)]
    assert abs(images[3] - images[6]).max() <= 1 < abs(images[2] - images[6]).mean()


def test_it_goes_on_after_a_stop_whatever_came_between(tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "a" * n} for n in range(1, 8)])
    command = ["sample", LLADA2, "--input", source, *SAMPLED]
    run(*command, "--out", "unbroken")
    add, out = listing.Listing.add, tmp_path / "samples"

    def interrupted(self, position, *rest):
        if position == 3:
            with (out / "prompts.jsonl").open("a") as file:
                file.write('{"number": 3, "pro')
            raise RuntimeError("stop")
        return add(self, position, *rest)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="stop"):
        patch.setattr(listing.Listing, "add", interrupted)
        run(*command)
    run("sample", LLADA2, "--prompt", "between", *SAMPLED)
    for _ in range(2):
        run(*command, "sample.batch_size=2")
    lines = listed(out)
    assert lines.pop(3)["number"] == 7 and lines == listed(tmp_path / "unbroken")
    write_jsonl(source, [{"prompt": "b" * n} for n in range(1, 8)])
    run(*command)
    assert [line["prompt"] for line in listed(out)[8:10]] == ["b", "bb"], "other data is new work"


@pytest.mark.timeout(200)
def test_two_ranks_give_what_one_gives_one_at_a_time(tmp_path):
    command = ["sample", NANOVLM, "--input", "builtin:questions", "--limit", 9, *SAMPLED]
    run(*command, "--nproc", 2, "--out", "two")
    run(*command, "sample.batch_size=1", "--out", "one")
    assert listed(tmp_path / "two") == listed(tmp_path / "one")
    assert len(listed(tmp_path / "two")) == 9


def test_a_listing_of_the_first_release_is_added_to(tmp_path):
    old = '{"file": "0000.png", "prompt": "a"}\n'
    write_files(tmp_path / "samples", {"prompts.jsonl": old, "0000.png": image_bytes()})
    run("sample", LUMINA, "--prompt", "b", *QUICK)
    assert [line["file"] for line in listed(tmp_path / "samples")] == ["0000.png", "0001.png"]


def test_several_models_share_a_grid_with_a_column_each(tmp_path):
    published = export(LUMINA, tmp_path / "published", ema=False)
    (published / "ds_train.json").unlink()
    own = json.loads((LUMINA / "checkpoints/step-00000003/manifest.json").read_text())["recipe"]
    encoders = f"encoders={json.dumps(own['encoders'])}"
    prompts = [f"--prompt={text}" for text in "abc"]
    run("sample", LUMINA, published, *prompts, encoders, *QUICK)
    lines, grid = listed(tmp_path / "samples"), Image.open(tmp_path / "samples/grid-0000.png")
    assert [line["checkpoint"] == str(published) for line in lines] == [False] * 3 + [True] * 3
    assert grid.width == 2 * 168 + 8 and grid.height > 3 * 168
    run("sample", LLADA2, NANOVLM, "--prompt", "a", "--out", "texts", *SAMPLED)
    text = (tmp_path / "texts/grid-0000.txt").read_text(errors="replace")
    assert "[llada2/step-00000002] " in text and "[nanovlm/step-00000002] " in text


@pytest.mark.parametrize(
    ("model", "arguments", "parts"),
    [
        (BAGEL, ["--input", "builtin:edits"], [None]),
        (
            BAGEL,
            ["--input", "builtin:scenes", "--think", "sample.think_tokens=3"],
            ["plan", "image"],
        ),
        (MODUS, ["--input", "builtin:scenes", "--target", "depth"], ["depth"]),
    ],
)
def test_the_unified_models_take_their_own_sources(tmp_path, model, arguments, parts):
    run("sample", model, *arguments, "--limit", 1, "--steps", 1)
    lines = listed(tmp_path / "samples")
    assert [line.get("part") for line in lines] == parts
    assert Image.open(tmp_path / "samples" / lines[-1]["file"]).mode == "RGB"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--input", "in.txt", "--prompt", "a"], "not both"),
        (["--prompt", "a", "--limit", 1], "are for --input"),
        (["--input", "empty.txt"], "holds no prompts"),
        (["--input", "gone.jsonl"], "nothing matches gone.jsonl"),
        (["--input", "validation"], "has no validation set"),
        (["--input", "*.jsonl"], "Name one, as with --split test"),
        (["--input", "test.jsonl", "--image", "a.png"], "bring their own"),
        (["--prompt", "a", "--image", "a.png"], "reads text alone"),
    ],
)
def test_a_mistake_leaves_nothing_behind(tmp_path, arguments, message):
    files = {"in.txt": "a", "empty.txt": "\n", "a.png": image_bytes()}
    write_files(tmp_path, files | {"train.jsonl": '{"text": "a"}', "test.jsonl": '{"text": "a"}'})
    with pytest.raises(UserError, match=message):
        run("sample", LUMINA, *arguments)
    assert not (tmp_path / "samples").exists()
