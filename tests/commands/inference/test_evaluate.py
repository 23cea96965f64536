"""`ds-train eval`, and what must agree with it: validation, the harness and the Python API."""

import json
from types import SimpleNamespace

import datasets
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ds_train
from ds_train.errors import UserError
from tests.commands.check.helpers import refused
from tests.commands.inference.helpers import LLADA2, MODUS, run
from tests.helpers import read_lines, train, zero_config
from tests.text_helpers import source, write_jsonl

pytestmark = pytest.mark.timeout(200)


def brevity(prediction, reference):
    return -len(prediction)


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    """To repeat a digit. Some of its answers are wrong, so that no model gets them all."""
    folder = tmp_path_factory.mktemp("task")
    write_jsonl(folder / "taught.jsonl", [{"question": d, "answer": d} for d in "1234" * 4])
    asked = zip("123412341", "123412999", strict=True)
    return write_jsonl(folder / "asked.jsonl", [{"question": q, "answer": a} for q, a in asked])


@pytest.fixture(scope="module")
def trained(task):
    """Two ZeRO-3 ranks share out its last validation."""
    overrides = [
        source(task.with_name("taught.jsonl")),
        "model={width: 32, layers: 1, heads: 2, kv_heads: 1, head_dim: 16, mlp_width: 32}",
        "train={steps: 120, batch_size: 8}",
        "schedule={kind: constant, warmup_steps: 0}",
        "optimizer.lr=5e-3",
        "checkpoint.every=40",
        f"validation={{sources: [{task}], every: 40, examples: 9, metric: accuracy}}",
        f"validation.metrics=[{__name__}:brevity, number]",
        "sample={max_tokens: 3, prompts: []}",
        "data.workers=0",
    ]
    folder = task.parent
    train(folder / "run", *overrides, recipe="llada2/tiny")
    overrides += ["train.steps=121", zero_config(folder)]
    return train(folder / "run", *overrides, recipe="llada2/tiny", ranks=2)


def test_it_agrees_with_validation_at_each_checkpoint(tmp_path, trained, task, capsys):
    checkpoints = sorted(trained.path.glob("checkpoints/step-*"))
    metrics = ["--metric", "number", "--metric", "loss", "--metric", f"{__name__}:brevity"]
    run("eval", *checkpoints, task, *metrics, "--json", "new/r.json", "sample.batch_size=1")
    results = json.loads((tmp_path / "new/r.json").read_text())
    validated = read_lines(trained.path / "validation.jsonl")
    for result, line in zip(results, validated, strict=True):
        keys = ["samples", "accuracy", "accuracy_stderr", "loss", f"{__name__}:brevity"]
        assert [result[key] for key in keys] == pytest.approx([line[key] for key in keys], rel=1e-4)
    assert results[-1]["accuracy"] == 6 / 9 > results[0]["accuracy"]
    *_, header, _, _, _, last, _ = capsys.readouterr().out.splitlines()
    assert "accuracy (number)" in header and last.split()[:5] == [
        *("step-00000121", "raw", "9", "0", "0.6667")
    ]
    predictions = read_lines(tmp_path / "evals/asked-1/predictions.jsonl")[-9:]
    shown = "".join(
        f"Question: {p['prompt']}\nExpected: {p['reference']}\nModel:    {p['prediction']}\n\n"
        for p in predictions
    )
    assert shown == (trained.path / "samples/validation-00000121.txt").read_text()


def test_the_highest_accuracy_makes_the_best_checkpoint(trained):
    board = EventAccumulator(str(trained.path / "tensorboard")).Reload()
    first_best = max(board.Scalars("validation/accuracy"), key=lambda event: event.value)
    assert ds_train.Run(trained.path).best.name == f"step-{first_best.step:08d}"


def test_an_average_is_of_the_last_or_the_best(tmp_path, trained):
    def exported(path, *flags):
        run("export", path, out := tmp_path / str(len([*tmp_path.iterdir()])), *flags)
        return load_file(next(out.glob("*.safetensors")))

    lines = read_lines(trained.path / "validation.jsonl")
    best = sorted(lines, key=lambda line: -line["accuracy"])[:2]
    for wish, chosen in [("2", lines[-2:]), ("best:2", best)]:
        a, b = (exported(trained.path / f"checkpoints/step-{n['step']:08d}") for n in chosen)
        mean = {name: (a[name] + b[name]) / 2 for name in a}
        torch.testing.assert_close(exported(trained.path, "--average", wish), mean)
    for wish, message in [("5", "has only 4"), ("0", "write last:K")]:
        with pytest.raises(UserError, match=message):
            exported(trained.path, "--average", wish)


def test_the_harness_reports_the_same_accuracy(tmp_path, trained, task):
    import lm_eval
    from lm_eval.tasks import TaskManager

    import ds_train.harness

    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(task)}}}
    common |= {"test_split": "test", "doc_to_text": "question", "target_delimiter": ""}
    written = {"task": "written", "output_type": "generate_until", "doc_to_target": "answer"}
    written |= {"generation_kwargs": {"until": []}, "metric_list": [{"metric": "exact_match"}]}
    chosen = {"task": "chosen", "output_type": "multiple_choice", "doc_to_choice": [*"12349"]}
    chosen |= {"doc_to_target": lambda doc: "12349".index(doc["answer"])}
    theirs = lm_eval.simple_evaluate(
        "ds_train",
        f"pretrained={trained.path},sample.batch_size=4",
        [common | written, common | chosen | {"metric_list": [{"metric": "acc"}]}],
        apply_chat_template=True,
        task_manager=TaskManager(include_defaults=False),
    )["results"]
    ours = ds_train.evaluate(trained.path, task, metrics="exact")
    assert theirs["written"]["exact_match,none"] == theirs["chosen"]["acc,none"] == ours["accuracy"]
    assert theirs["written"]["exact_match_stderr,none"] == pytest.approx(ours["accuracy_stderr"])


@pytest.mark.parametrize(
    ("record", "metric", "reference"),
    [
        ({"question": "a", "answer": "b"}, "exact", "b"),
        ({"question": "a", "answer": "So 2.\n#### 2"}, "number", "So 2.\n#### 2"),
        ({"question": "a", "choices": ["1", "0"], "answer": 1}, "choice", "B"),
    ],
)
def test_the_default_metric_suits_the_source(tmp_path, record, metric, reference):
    result = ds_train.evaluate(LLADA2, write_jsonl(tmp_path / "a.jsonl", [record] * 3), limit=2)
    assert (result["samples"], result["accuracy"], result[metric]) == (2, 0, 0)
    assert read_lines(tmp_path / "evals/a-1/predictions.jsonl")[0]["reference"] == reference


def test_answers_that_reach_the_limit_are_counted(tmp_path, trained, task):
    assert "cut" not in ds_train.evaluate(trained.path, task)
    assert ds_train.evaluate(trained.path, task, "sample.max_tokens=1")["cut"] == 9
    assert read_lines(tmp_path / "evals/asked-2/predictions.jsonl")[0]["is_cut"]


def test_the_harness_keeps_text_as_text_and_scores_any_length(trained):
    from ds_train.harness import DiffusionLM

    def asked(method, *arguments):
        return method([SimpleNamespace(args=arguments)])[0]

    model = DiffusionLM(str(trained.path), mc_num=4, **{"chat.max_tokens": 32})
    assert len(model._context("<|im_end|>")) == 10
    chat = model.apply_chat_template([{"role": "user", "content": "2"}])
    assert model._chats.pop(chat) == model._context(chat), "as when it comes from a cache"
    assert asked(model.generate_until, chat, {"until": ["3"]}) == "2"
    assert asked(model.generate_until, chat, {"until": ["2"]}) == ""
    first_window = asked(model.loglikelihood, "", "1" * 31)[0]
    assert asked(model.loglikelihood_rolling, "1" * 31) == pytest.approx(first_window)
    assert asked(model.loglikelihood_rolling, "1" * 70) < first_window < 0
    with pytest.raises(UserError, match=r"more than chat\.max_tokens"):
        asked(model.loglikelihood, "1" * 30, "123")


def test_a_function_in_a_stored_recipe_is_not_run(trained):
    assert f"{__name__}:brevity" not in ds_train.evaluate(trained.path, "validation")


def test_modus_has_its_own_scores(tmp_path):
    keys = {"path": "builtin:modalities", "target": "depth", "conditions": ["rgb"], "limit": 2}
    result = ds_train.evaluate(MODUS, keys, "sample.steps=1", out=tmp_path / "out")
    lines = read_lines(tmp_path / "out/predictions.jsonl")
    errors = [line["scores"]["generated/depth/image_error"] for line in lines]
    assert result["generated/depth/image_error"] == pytest.approx(sum(errors) / 2)
    assert len([*tmp_path.glob("out/*expected*.png")]) == 2


def test_a_datasets_training_split_is_never_taken_unasked(tmp_path):
    rows = {"train": 3, "test": 2}
    splits = {
        name: datasets.Dataset.from_dict({"question": ["a"] * count, "answer": ["b"] * count})
        for name, count in rows.items()
    }
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "set")
    with pytest.raises(UserError, match="--split test"):
        run("eval", LLADA2, "set")
    run("eval", LLADA2, "set", "--split", "test", "--json", "r.json")
    assert json.loads((tmp_path / "r.json").read_text())["samples"] == 2


def test_what_cannot_be_scored_is_said(tmp_path, task):
    unanswered = write_jsonl(tmp_path / "a.jsonl", [{"question": "a"}])
    for arguments, message in [
        ([unanswered, "--metric", "exact"], "no answer to compare with"),
        ([task, "--metric", "numbr"], "Did you mean 'number'"),
        ([task, "--metric", "generated"], "no scores of its own"),
        ([task, "--out", task.parent], "not an empty folder"),
        ([], "name a run and a source"),
    ]:
        with pytest.raises(UserError, match=message):
            run("eval", LLADA2, *arguments)
    for override, message in [
        ("validation.metrics=[exakt]", "Did you mean 'exact'"),
        ("validation.metric=gone:score", "is not a function"),
        (source(task), "nothing to take 'exact' on"),
    ]:
        overrides = ["validation.metric=accuracy", override]
        assert message in refused(tmp_path / "run", *overrides, recipe="llada2/tiny")
