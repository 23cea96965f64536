import io
import json
import multiprocessing
import shutil

import datasets
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from ds_train.commands.train.preflight import preflight
from ds_train.data.dataset import open_sources, open_validation_sources, visits_in_order
from ds_train.data.records.images import is_image
from ds_train.data.sources.tables import reader as table_reader
from ds_train.errors import UserError
from tests.helpers import build_family, image_bytes, write_image_shards
from tests.text_helpers import first_epoch, source, write_jsonl

RECORDS = [
    {"question": "Agent?", "answer": "007"},
    {"question": 'Say "a, b;\nc"', "answer": "NA"},
    {"question": "Wann öffnet es?", "answer": "2024-01-02"},
]
CSV = 'question,answer\nAgent?,007\n"Say ""a, b;\nc""",NA\nWann öffnet es?,2024-01-02\n'


def opened(*overrides):
    recipe, _ = preflight("lumina/tiny", overrides)
    sources = open_sources(recipe.data)
    return sources, open_validation_sources(recipe, sources)


def visits(path, **keys):
    return list(visits_in_order(opened(source(path, **keys))[0]))


def records(path, **keys):
    return [json.loads(visit.read().files["json"]) for visit in visits(path, **keys)]


def numbered(count, start=0):
    return [{"n": number} for number in range(start, count)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", "".join(json.dumps(record) + "\n" for record in RECORDS)),
        ("a.JSON", "\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS))),
        ("a.json", json.dumps(RECORDS, indent=2, ensure_ascii=False)),
        ("a.csv", CSV),
        ("a.csv", "sep=,\n" + CSV),
        (
            "a.csv",
            "\ufeff\n" + CSV.replace("\n", "\r\n").replace("question,", "Question , ") + ",\n",
        ),
        ("a.csv", CSV.replace("n,a", "n;a").replace("?,", "?;").replace('",N', '";N')),
        ("a.tsv", CSV.replace("n,a", "n\ta").replace("?,", "?\t").replace('",N', '"\tN')),
    ],
)
def test_text_tables_keep_their_values_as_typed(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert records(tmp_path / name) == RECORDS


def test_parquet_files_and_saved_folders(tmp_path):
    dataset = datasets.Dataset.from_list(RECORDS)
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "one", num_shards=2)
    datasets.DatasetDict(train=dataset, test=dataset.select([2])).save_to_disk(tmp_path / "splits")
    for name in ("a.parquet", "*.parquet", "one", "splits"):
        assert records(tmp_path / name) == RECORDS
    assert [visit.key for visit in visits(tmp_path / "one")] == ["row 0", "row 1", "row 2"]
    assert records(tmp_path / "splits", split="test") == RECORDS[2:]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A dataset as the Hub keeps one, which `datasets` loads through the same calls."""
    folder, configs = tmp_path_factory.mktemp("repository"), []
    for name in "abc":
        for split in ("train", "test"):
            rows = [{"origin": f"{name} {split}"}]
            datasets.Dataset.from_list(rows).to_parquet(folder / name / f"{split}.parquet")
        files = [{"split": split, "path": f"{name}/{split}*"} for split in ("train", "test")]
        configs.append({"config_name": name, "data_files": files})
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    return folder


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"config": "b"}, ["b train"]),
        ({"config": ["c", "a"], "split": "test"}, ["c test", "a test"]),
        ({"config": "all"}, ["a train", "b train", "c train"]),
    ],
)
def test_one_several_or_all_configs(repository, keys, expected):
    assert [record["origin"] for record in records(repository, **keys)] == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [({}, "Config name is missing.*'a', 'b', 'c'"), ({"config": "a", "split": "dev"}, "dev")],
)
def test_a_missing_config_or_split_is_named(repository, keys, message):
    with pytest.raises(UserError, match=message):
        records(repository, **keys)


def test_stored_images_class_names_and_columns_serve_lumina(tmp_path):
    features = {"img": datasets.Image(), "label": datasets.ClassLabel(names=["wide", "tall"])}
    columns = {"img": [Image.new("RGB", (40, 30)), Image.new("L", (30, 40))], "label": [0, 1]}
    datasets.Dataset.from_dict(columns, datasets.Features(features)).save_to_disk(tmp_path)
    family = build_family(source(tmp_path, columns={"caption": "label"}), "captions.dropout=0")
    encoded, skipped = first_epoch(family)
    assert not skipped
    assert encoded["row 0"].image.shape == (24, 32, 3) and encoded["row 1"].image.shape[0] == 32
    assert encoded["row 1"].text == family.encoders.text.tokenize("tall")


def test_an_image_is_one_a_list_a_path_inline_or_absent(tmp_path):
    (tmp_path / "pictures/sub").mkdir(parents=True)
    for name, width in (("a.jpg", 3), ("sub/b.png", 5)):
        (tmp_path / "pictures" / name).write_bytes(image_bytes((width, 2)))
    inline = [{"role": "user", "content": [{"type": "image", "image": "a.jpg"}]}]
    rows = [
        {"image": "a.jpg"},
        {"image": ["sub\\b.png", "a.jpg"]},
        {"images": [], "image": None},
        {},
    ]
    rows += [{"messages": inline}, {"images": '["a.jpg"]'}, {"images": "[]"}]
    rows += [{"file_name": "a.jpg"}, {"file_name": "main.py"}]
    table = write_jsonl(tmp_path / "a.jsonl", rows)
    found = [visit.read().files for visit in visits(table, root=str(tmp_path / "pictures"))]
    widths = [
        [Image.open(io.BytesIO(v)).width for k, v in files.items() if is_image(k)]
        for files in found
    ]
    assert widths == [[3], [5, 3], [], [], [3], [3], [], [3], []]


def test_bad_rows_are_named_and_a_image_that_turns_up_is_used(tmp_path):
    rows = [{"image": name, "answer": "A"} for name in ("late.png", "a.jsonl", "http://a/b.png")]
    table = write_jsonl(tmp_path / "a.jsonl", [*rows, RECORDS[0]])
    table.write_text(table.read_text() + '\n{"cut": \n')
    family = build_family(source(table), recipe="nanovlm/tiny")
    encoded, skipped = first_epoch(family)
    reasons = {
        "line 1": "does not exist",
        "line 2": "not readable",
        "line 3": "URL",
        "line 6": "JSON",
    }
    assert list(encoded) == ["line 4"] and all(reasons[key] in skipped[key] for key in reasons)
    fingerprint = open_sources(family.recipe.data)[0].fingerprint

    (tmp_path / "late.png").write_bytes(image_bytes())
    assert set(first_epoch(family)[0]) == {"line 1", "line 4"}
    assert open_sources(family.recipe.data)[0].fingerprint == fingerprint


def test_mapped_columns_outrank_all_others(tmp_path):
    row = {"messages": [{"role": "user"}], "question": "Q", "answer": "short", "solution": "long"}
    table = source(write_jsonl(tmp_path / "a.jsonl", [row]), columns={"output": "solution"})
    family = build_family(table, recipe="nanovlm/tiny")
    ids, supervised = first_epoch(family)[0]["line 1"].tokens
    assert family.chat.decode(ids[supervised]) == "long"


def test_several_image_columns_need_a_choice(tmp_path):
    pictures = {name: [Image.new("RGB", (n, n))] for n, name in enumerate(["img", "mask"], start=1)}
    datasets.Dataset.from_dict(pictures).save_to_disk(tmp_path)
    with pytest.raises(UserError, match=r"several image columns \(img, mask\)"):
        visits(tmp_path)
    assert visits(tmp_path, columns={"image": "mask"})[0].members["png"].width == 2


def test_a_folder_gives_all_its_parquet_files_but_never_mixes_splits(tmp_path):
    rows = datasets.Dataset.from_list(numbered(2))
    for name, part in {"extra[1]": [0], "latest/train": [1], "none": []}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        parquet.write_table(
            rows.data.table.take(pa.array(part, "int64")), tmp_path / f"{name}.parquet"
        )
    assert records(tmp_path) == numbered(2)
    rows.to_parquet(tmp_path / "test-0.parquet")
    with pytest.raises(UserError, match="holds test data among the rest"):
        records(tmp_path)


def test_indented_cells_keep_their_spaces(tmp_path):
    (tmp_path / "a.csv").write_text('a,b\n"  x\n  y", z \n')
    assert records(tmp_path / "a.csv") == [{"a": "  x\n  y", "b": "z"}]


def index_files(table):
    return [shard.index.file for shard in opened(source(table))[0][0].shards]


@pytest.mark.timeout(60)
def test_ranks_that_open_a_new_table_together_share_one_copy(tmp_path):
    table = write_jsonl(tmp_path / "a.jsonl", [{"text": "x" * 10_000}] * 1000)
    with multiprocessing.get_context("fork").Pool(4) as pool:
        assert pool.map(index_files, [table] * 4) == [index_files(table)] * 4


def test_a_limit_takes_the_first_samples(tmp_path, monkeypatch, shards):
    monkeypatch.setattr(table_reader, "SHARD_ROWS", 3)
    write_jsonl(tmp_path / "0.jsonl", numbered(7))
    write_jsonl(tmp_path / "1.jsonl", numbered(14, 7))
    (tmp_path / "2.jsonl").write_text("never read")
    for limit in (2, 7, 11):
        assert records(tmp_path / "*.jsonl", limit=limit) == numbered(limit)
    assert [visit.key for visit in visits(shards, limit=23)] == [f"s{n:04d}" for n in range(23)]


def held_out(path, holdout=0.2, *overrides, **keys):
    sides = opened(source(path, holdout=holdout, **keys), *overrides)
    return [{visit.read().files["json"] for visit in visits_in_order(side)} for side in sides]


def test_a_sample_stays_on_its_side_of_the_holdout(tmp_path):
    trained, held = held_out(write_jsonl(tmp_path / "a.jsonl", numbered(500)))
    assert len(trained | held) == 500 and not trained & held and 70 < len(held) < 130
    grown = write_jsonl(tmp_path / "b.jsonl", numbered(800)[::-1] * 2)
    more_trained, more_held = held_out(grown, 0.2, "run.seed=5")
    assert trained < more_trained and held < more_held and not more_trained & more_held
    assert held_out(grown, 0.1)[1] < more_held
    assert held_out(tmp_path / "a.jsonl", limit=100)[1] < held


def test_shards_hold_samples_out_by_their_keys(tmp_path, shards):
    trained, held = held_out(shards)
    assert len(trained) + len(held) == 50 and held
    assert held_out(write_image_shards(tmp_path, [5, 45])) == [trained, held]


def test_the_fingerprint_follows_the_content_and_the_selection(tmp_path):
    first = write_jsonl(tmp_path / "a.jsonl", numbered(50))
    variants = [source(first), source(shutil.copy(first, tmp_path / "b.jsonl"))]
    variants += [source(first, limit=9), source(first, holdout=0.5)]
    variants.append(source(write_jsonl(tmp_path / "c.jsonl", numbered(51, 1))))
    prints = [opened(variant)[0][0].fingerprint for variant in variants]
    assert prints[0] == prints[1] and len(set(prints)) == 4


def test_sources_get_distinct_names(tmp_path):
    table = write_jsonl(tmp_path / "my chat.v2.jsonl", numbered(1))
    listed = [str(table), {"path": f"{tmp_path}/my chat*"}, {"path": str(table), "name": "x"}]
    sources, _ = opened(f"data.sources={json.dumps([*listed, 'builtin:scenes'])}")
    assert [each.name for each in sources] == ["my-chat", "my-chat-2", "x", "scenes"]


@pytest.mark.parametrize(
    ("name", "text", "keys", "message"),
    [
        ("a.csv", "q,a\n1,2\n3,4,5\n", {}, "a.csv:3: this row has 3 cells"),
        ("a.csv", 'q,a\n1,2\n"3,4\n5,6\n', {}, "a.csv:3: invalid CSV"),
        ("a.csv", "q,Q\n1,2\n", {}, "two columns are named 'q'"),
        ("a.csv", "q,a\n", {}, "holds no samples"),
        ("a.csv", "q,a\n1,\udce9\n", {}, "a.csv:2: this is not UTF-8"),
        ("a.csv", "query,a\n1,2\n", {"columns": {"text": "qery"}}, "Did you mean 'query'"),
        ("a.csv", "q,a\n1,2\n", {"columns": {"captoin": "a"}}, "never read.*mean 'caption'"),
        ("a.jsonl.gz", "junk", {}, "is compressed"),
        ("a.csv", "q,a\n1,2\n", {"split": "val"}, "no samples of the split 'val'"),
        ("a.csv", "q,a\n1,2\n", {"root": "nowhere"}, "nowhere is not a folder"),
        ("a.csv", "q,a\n1,2\n", {"holdout": 1e-9}, "takes none"),
        ("a.json", '[{"a": 1},\n{]', {}, "a.json:[12]: cannot read this line"),
        ("a.parquet", "junk", {}, "cannot load .*a.parquet"),
    ],
)
def test_unusable_tables_are_refused_by_name(tmp_path, name, text, keys, message):
    (tmp_path / name).write_bytes(text.encode(errors="surrogateescape"))
    with pytest.raises(UserError, match=message):
        records(tmp_path / name, **keys)
