"""What earlier releases wrote still opens. The files in tests/fixtures are never regenerated."""

import hashlib
import json
import shutil

import pytest
import torch

from ds_train.data.dataset import open_sources
from ds_train.data.sources.builtin.sorting import sorting_table
from ds_train.errors import UserError
from ds_train.families import load_recipe
from tests.helpers import ROOT, export, read_lines, sample, train, write_files

V1, V2, V3, V4 = (ROOT / f"tests/fixtures/v{version}" for version in (1, 2, 3, 4))


@pytest.mark.timeout(200)
def test_a_version_1_run_continues_as_it_would_have(tmp_path):
    """It stopped after three steps on two ranks; the expected figures are of six unbroken steps."""
    path = shutil.copytree(V1 / "run", tmp_path / "run")
    sources = f"data.sources=[{{path: {V1 / 'shards'}}}]"
    run = train(path, sources, "train.steps=6", recipe=path / "recipe.yaml")
    expected = json.loads((V1 / "expected.json").read_text())
    assert "Resuming from" in run.output
    assert list(run.curve()) == pytest.approx(expected["losses"], rel=1e-4)
    ema = torch.cat([tensor.flatten() for tensor in run.tensors("ema").values()])
    assert ema.norm().item() == pytest.approx(expected["ema_norm"], rel=1e-4)


def test_a_version_1_checkpoint_samples_without_its_moments(tmp_path):
    checkpoint = V1 / "run/checkpoints/step-00000003"
    shutil.copytree(checkpoint, tmp_path / "copy", ignore=shutil.ignore_patterns("exp_avg*"))
    sample(tmp_path / "copy", ["a picture"], None, tmp_path / "out", None, [])
    assert (tmp_path / "out/0000.png").exists()


def test_a_folder_keeps_the_fingerprint_that_its_runs_have_stored(tmp_path):
    png = b"only its size counts"
    files = {"a/1.png": png, "a/1.json": '{"question": "Q", "answer": 1.50}', "a/bare.png": png}
    files |= {"a/2.png": png, "a/2.txt": b"caf\xe9", "b/1.png": png, "b/2.png": png}
    rows = [{"file_name": "1.png", "path": "origin"}, {"file_name": "http://a/2.png"}]
    files["b/metadata.jsonl"] = "\n".join(json.dumps(row | {"text": "a"}) for row in rows)
    paths = f"data.sources=[{write_files(tmp_path, files) / 'a'}, {tmp_path / 'b'}]"
    sources = open_sources(load_recipe("lumina/tiny", [paths]).data)
    assert [source.fingerprint[:12] for source in sources] == ["c41ca96c407e", "d580869ce359"]


def test_version_1_of_the_scenes_is_still_drawn():
    (scenes,) = open_sources(load_recipe("lumina/tiny").data)
    assert scenes.fingerprint.startswith("ce2d560a4112161b")


@pytest.mark.timeout(200)
@pytest.mark.parametrize("family", ["nanovlm", "llada2"])
def test_a_version_1_text_run_continues_as_it_would_have(tmp_path, family):
    """It stopped after two steps; the expected figures are of four unbroken steps."""
    path = shutil.copytree(V1 / "text" / family, tmp_path / "run", symlinks=True)
    moved = f"data.sources.0.path={V1 / 'text/talk.jsonl'}"
    run = train(path, moved, "train.steps=4", recipe=path / "recipe.yaml")
    assert "Resuming from" in run.output
    for log, losses in json.loads((V1 / "text/expected.json").read_text())[family].items():
        found = [line["loss"] for line in read_lines(path / f"{log}.jsonl")]
        assert found == pytest.approx(losses, rel=1e-4)


def test_version_1_of_the_sorting_table_is_still_written():
    digest = hashlib.sha256(sorting_table().read_bytes()).hexdigest()
    assert digest.startswith("c3bc3c9c9b8d073d")


@pytest.mark.timeout(200)
@pytest.mark.parametrize("family", ["bagel", "llada_o", "modus"])
def test_a_version_1_unified_run_continues_as_it_would_have(tmp_path, family):
    """It stopped after two steps; the expected figures are of four unbroken steps."""
    path = shutil.copytree(V1 / "unified" / family, tmp_path / "run")
    briefly = ["validation.generated=1"] * (family == "modus")
    run = train(path, "train.steps=4", *briefly, recipe=path / "recipe.yaml")
    expected = json.loads((V1 / "unified/expected.json").read_text())[family]
    assert "Resuming from" in run.output and list(run.curve()) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "fingerprint"),
    [("edits", "47c4d71d315c"), ("questions", "73284827746f"), ("modalities", "1756c30b7f15")],
)
def test_version_1_of_the_unified_sources_is_still_drawn(name, fingerprint):
    (source,) = open_sources(load_recipe("lumina/tiny", [f"data.sources=[builtin:{name}]"]).data)
    assert source.fingerprint.startswith(fingerprint)


@pytest.mark.timeout(200)
def test_a_version_2_checkpoint_continues_from_a_version_1_cache(tmp_path):
    """Adapters, stopped after two steps on two ranks; the losses are of four unbroken steps."""
    path = shutil.copytree(V2 / "run", tmp_path / "run")
    moved = f"data.sources=[{V2 / 'cache'}]"
    run = train(path, moved, "train.steps=4", recipe=path / "recipe.yaml")
    expected = json.loads((V2 / "expected.json").read_text())
    assert "Resuming from" in run.output and list(run.curve()) == pytest.approx(expected, rel=1e-4)


def test_a_checkpoint_without_an_origin_outlives_damage_to_the_run_before_it(tmp_path):
    path = shutil.copytree(V1 / "run/checkpoints/step-00000003", tmp_path / "checkpoint")
    before = write_files(tmp_path / "before", {"checkpoints/step-00000001/manifest.json": "{"})
    manifest = json.loads((path / "manifest.json").read_text())
    manifest["recipe"]["model"]["init_from"] = str(before)
    (path / "manifest.json").write_text(json.dumps(manifest))
    sample(path, ["a picture"], None, tmp_path / "out", None, [])
    assert (tmp_path / "out/0000.png").exists()


@pytest.mark.timeout(200)
def test_a_version_3_checkpoint_continues_from_a_copy_of_its_base(tmp_path, hub):
    """A DoRA on a commit that the Hub has lost. The losses are of four unbroken steps."""
    path, copy = shutil.copytree(V3 / "run", tmp_path / "run"), tmp_path / "copy"
    other = f"model.init_from={export(V1 / 'run', tmp_path / 'other', ema=True)}"
    with pytest.raises(UserError, match=r"needs the frozen weights of me/lumina@.*other weights"):
        export(path, tmp_path / "merged", other)
    own = [f"model.init_from={export(V1 / 'run', copy, ema=False)}", "train.steps=4"]
    run = hub.train(path, f"data.sources.0.path={V1 / 'shards'}", *own, recipe=path / "recipe.yaml")
    expected = json.loads((V3 / "expected.json").read_text())
    assert list(run.curve()) == pytest.approx(expected, rel=1e-4)


@pytest.mark.timeout(200)
def test_a_version_4_checkpoint_continues_against_its_reference(tmp_path):
    """It stopped after two steps of DPO. The losses are of four unbroken steps."""
    path = shutil.copytree(V4 / "run", tmp_path / "run")
    own = [f"data.sources.0.path={V4 / 'pairs.tar'}", "train.steps=4"]
    run = train(path, *own, recipe=path / "recipe.yaml")
    expected = json.loads((V4 / "expected.json").read_text())
    assert list(run.curve()) == pytest.approx(expected, rel=1e-4)
