"""A table as people and their programs save it reads as the clean file does."""

import base64
import csv
import io
import json
import random

import pytest

from ds_train.data.records import parsing
from ds_train.data.sources.tables import files as table_files
from ds_train.errors import UserError
from tests.helpers import image_bytes, visits_of, write_files

ROWS = [{"question": "Size?", "answer": '5" wide'}, {"question": "Why, then?", "answer": "1.50"}]
BODY = 'question,answer\nSize?,"5"" wide"\n"Why, then?",1.50\n'
PIECES = [
    "a",
    "é猫",
    "007",
    "1.50",
    ",",
    ";",
    '"',
    '""',
    "'",
    "\t",
    "\n",
    " ",
    "\\",
    "NA",
    "\u2028",
]


def records_in(folder, name, content, **keys):
    visits = visits_of(write_files(folder, {name: content}) / name, **keys)
    return [visit.problem or json.loads(visit.read().files["json"]) for visit in visits]


def random_rows(rng):
    def cell():
        return "".join(rng.choices(PIECES, k=rng.randint(1, 4))).strip() or "a"

    return [{"question": cell(), "answer": cell()} for _ in range(rng.randint(1, 6))]


@pytest.mark.parametrize(
    "above",
    [
        "My data\n",
        "\n\n",
        ",\n,\n",
        "My data,\n,\n",
        "Sales, 2024\n\n",
        "\ufeffsep=,\r\n",
        "A\nB\n",
    ],
)
def test_a_title_or_empty_rows_above_the_header(tmp_path, above):
    assert records_in(tmp_path, "a.csv", above + BODY + ",\n\n") == ROWS


def test_a_title_above_columns_of_the_users_own(tmp_path):
    content = "Export, March\n" + BODY.replace("question,answer", "Task,Reply")
    columns = {"question": "Task", "answer": "Reply"}
    assert records_in(tmp_path, "a.csv", content, columns=columns) == ROWS


@pytest.mark.parametrize(
    "cells",
    [['"Hi', "plain", 'there"'], ['"Hi" she said', "x"], ['5" wide', '7" tall'], ['"quoted"', "x"]],
)
def test_quotes_in_a_plain_tsv_are_text(tmp_path, cells):
    content = "question\tanswer\n" + "".join(f"Q\t{cell}\n" for cell in cells)
    assert [record["answer"] for record in records_in(tmp_path, "a.tsv", content)] == cells


@pytest.mark.parametrize("seed", range(60))
def test_what_pythons_csv_writes_is_read_back(tmp_path, seed):
    rows = random_rows(rng := random.Random(seed))
    delimiter, text = rng.choice(",;\t"), io.StringIO()
    style = {
        "delimiter": delimiter,
        "lineterminator": rng.choice(["\n", "\r\n"]),
        "quoting": rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    }
    csv.writer(text, **style).writerows(rng.choice([[], [["Title", ""], ["", ""]], [[], []]]))
    csv.writer(text, **style).writerows([rows[0].keys(), *(row.values() for row in rows)])
    content = text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig"]))
    assert records_in(tmp_path, "a.tsv" if delimiter == "\t" else "a.csv", content) == rows


@pytest.mark.parametrize("seed", range(20))
def test_what_pythons_json_writes_is_read_back(tmp_path, seed):
    rows = random_rows(rng := random.Random(seed))
    style = {"ensure_ascii": rng.random() < 0.5, "indent": rng.choice([None, 2])}
    listed, lined = json.dumps(rows, **style), "\n".join(json.dumps(row, **style) for row in rows)
    content = rng.choice([listed, lined]).replace("\n", rng.choice(["\n", "\r\n"]))
    assert (
        records_in(tmp_path, "a.json", content.encode(rng.choice(["utf-8", "utf-8-sig"]))) == rows
    )


@pytest.mark.parametrize("seed", range(30))
def test_damage_to_one_line_costs_no_other_line(tmp_path, seed):
    rows = [*ROWS, *random_rows(rng := random.Random(seed))]
    lines = [json.dumps(row).encode() for row in rows]
    at = rng.randrange(1, len(lines))
    lines[at] = lines[at][: rng.randrange(2, len(lines[at]))] + rng.choice([b"", b"\xff", b"\0"])
    found = records_in(tmp_path, "a.jsonl", b"\n".join(lines))
    assert found.pop(at).startswith("its .json file is not") and found == rows[:at] + rows[at + 1 :]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_a_record_beyond_the_size_limit_is_skipped(tmp_path, monkeypatch, name):
    monkeypatch.setattr(table_files, "MAX_RECORD_BYTES", 100)
    rows = [ROWS[0], {"question": "Q", "answer": "x" * 5000}, ROWS[1]]
    csv.writer(text := io.StringIO()).writerows([rows[0].keys(), *(row.values() for row in rows)])
    contents = {"a.jsonl": "\n".join(map(json.dumps, rows)), "a.json": json.dumps(rows)}
    found = records_in(tmp_path, name, contents.get(name, text.getvalue()))
    assert found == [ROWS[0], parsing.TOO_LARGE, ROWS[1]]


@pytest.mark.parametrize(("depth", "is_read"), [(63, True), (64, False), (200_000, False)])
def test_a_record_beyond_the_depth_limit_is_skipped(tmp_path, depth, is_read):
    line = '{"a": ' + "[" * depth + "]" * depth + "}"
    (found,) = records_in(tmp_path, "a.jsonl", line)
    assert found == (json.loads(line) if is_read else parsing.TOO_DEEP)


def test_base64_images_are_read_and_a_long_cell_gives_a_short_reason(tmp_path):
    encoded = base64.b64encode(png := image_bytes((30, 20))).decode()
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}
    rows = [{"image": encoded}, {"messages": [{"role": "user", "content": [part]}]}]
    rows.append({"image": "x." * 20_000 + "png"})
    write_files(tmp_path, {"a.jsonl": "\n".join(map(json.dumps, rows))})
    *good, bad = visits_of(tmp_path / "a.jsonl")
    assert [visit.read().files["png"] for visit in good] == [png, png]
    assert "does not exist" in bad.problem and len(bad.problem) < 500


def test_one_caption_that_is_not_utf8_is_to_be_saved_again(tmp_path):
    files = {"a.png": image_bytes(), "a.txt": "café".encode("cp1252")}
    write_files(tmp_path, files | {"b.png": image_bytes(), "b.txt": "café"})
    assert {visit.key: visit.problem for visit in visits_of(tmp_path)} == {
        "a.png": "its .txt file is not UTF-8 text; save that file again as UTF-8",
        "b.png": "",
    }
    with pytest.raises(UserError, match="Save it as UTF-8, or set the source's 'encoding'"):
        records_in(tmp_path, "a.csv", "text\ncafé".encode("cp1252"))
