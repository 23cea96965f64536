"""What holds for every family's export. Each one's stock loaders are tried beside its own tests."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from safetensors.torch import load_file, save

from ds_train.checkpoint.export import folder as export_folder
from ds_train.checkpoint.export.folder import ExportFolder
from ds_train.checkpoint.format import Checkpoint
from ds_train.checkpoint.integrity import checksum
from ds_train.checkpoint.key_map import Fusion, KeyMap
from ds_train.checkpoint.lora import Adapter
from ds_train.checkpoint.tensor_file import Entry, save_file
from ds_train.checkpoint.weights import LazyTensor, open_model_weights
from ds_train.errors import UserError
from ds_train.families import load_family, restore_recipe
from ds_train.trainer.start.weights import open_init_from
from tests.commands.check.helpers import refused
from tests.helpers import ROOT, export, read_lines, train

V1 = ROOT / "tests/fixtures/v1"
RUNS = {"lumina": V1 / "run"}
RUNS |= {family: V1 / "text" / family for family in ("nanovlm", "llada2")}
RUNS |= {family: V1 / "unified" / family for family in ("bagel", "llada_o", "modus")}


def weight_files(folder):
    files = (f for f in folder.glob("*.safetensors") if f.name.startswith(("ema", "model", "cons")))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def read(weights):
    return {name: tensor.read() for name, tensor in weights.items()}


@pytest.mark.reference
@pytest.mark.parametrize("family", ["lumina", "nanovlm", "llada2", "bagel", "llada_o"])
def test_a_published_model_comes_back_as_it_was(request, tmp_path, family):
    folder = request.config.getoption("--reference-dir") / family
    published, exported = weight_files(folder), weight_files(export(folder, tmp_path / "out"))
    assert published and exported.keys() == published.keys()
    for weights in (published, exported):
        weights.pop("norm_final.weight", None)  # Lumina never uses it
    torch.testing.assert_close(exported, published, rtol=0, atol=0)


@pytest.mark.parametrize("family", RUNS)
def test_a_new_run_starts_from_an_export_as_from_its_checkpoint(tmp_path, family):
    checkpoint, out = Checkpoint.find(RUNS[family]), export(RUNS[family], tmp_path / "out")
    values = checkpoint.manifest.recipe
    if family != "lumina":  # the export describes the model
        kept = ("coordinate_bins", "latents", "generation", "understanding")
        values["model"] = {key: value for key, value in values["model"].items() if key in kept}
    if family == "modus":
        values["model"]["registry"] = str(out / "modalities.json")
    onward = load_family(restore_recipe(values, "", [f"model.init_from={out}"]))
    found, expected = read(open_init_from(onward)), read(checkpoint.merged_weights(True))
    if family == "nanovlm":  # its code gives pixels in [0, 1], and this run had them in [-1, 1]
        kernel, bias = (f"vision.embeddings.patch_embedding.{kind}" for kind in ("weight", "bias"))
        expected[bias] -= expected[kernel].sum((1, 2, 3))
        expected[kernel] *= 2
    torch.testing.assert_close({name: found[name] for name in expected}, expected)


def test_converting_a_unified_model_keeps_its_other_files(tmp_path):
    first = export(RUNS["modus"], tmp_path / "first")
    second = export(first, tmp_path / "second", dtype="bf16")
    assert {file.name for file in second.iterdir()} == {file.name for file in first.iterdir()}
    assert json.loads((second / "llm_config.json").read_text())["dtype"] == "bfloat16"


def test_the_ema_by_default_and_half_precision(tmp_path):
    out = export(RUNS["lumina"], tmp_path / "out", dtype="bf16")
    checkpoint = Checkpoint.find(RUNS["lumina"])
    expected = {n: t.bfloat16() for n, t in read(checkpoint.model_weights(True)).items()}
    pickled = torch.load(out / "consolidated.00-of-01.pth", weights_only=True)
    for found in (weight_files(out), pickled):
        torch.testing.assert_close({name: found[name] for name in expected}, expected)


def test_the_raw_weights_on_request(tmp_path):
    out = export(RUNS["lumina"], tmp_path / "out", ema=False)
    expected = read(Checkpoint.find(RUNS["lumina"]).model_weights(False))
    found = load_file(out / "consolidated.00-of-01.safetensors")
    torch.testing.assert_close({name: found[name] for name in expected}, expected, rtol=0, atol=0)


def test_tensor_files_are_those_of_the_library_byte_for_byte(tmp_path):
    rng, types = torch.Generator().manual_seed(0), [torch.bool, torch.uint8, torch.int8]
    types += [torch.int16, torch.int32, torch.int64, torch.half, torch.bfloat16, torch.float]
    tensors = {
        f"{name}.{number}": (100 * torch.rand(size, generator=rng)).to(dtype)
        for number, dtype in enumerate([*types, torch.double, torch.complex64])
        for name, size in (("z", 3), ("é", 0), ("B", 2**20 + 1), ("a", 1))
    }
    entries = {name: Entry(t.dtype, tuple(t.shape), [t]) for name, t in tensors.items()}
    digest = save_file(entries, tmp_path / "ours")
    assert digest == hashlib.sha256(save(tensors)).hexdigest() == checksum(tmp_path / "ours")


def test_large_models_are_cut_into_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(export_folder, "MAX_SHARD_BYTES", 100)
    tensors = {f"t{n}": torch.rand(n, 7) for n in range(6)} | {"a.inv_freq": torch.rand(3)}
    weights = {name: LazyTensor.of(value.shape, value.detach) for name, value in tensors.items()}
    ExportFolder(tmp_path, "", "fp16").sharded("model.safetensors", weights)
    assert len(list(tmp_path.glob("model-0000?-of-00003.safetensors"))) == 3
    expected = {n: t if "inv_freq" in n else t.half().float() for n, t in tensors.items()}
    found = read(open_model_weights("", str(tmp_path)))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    with pytest.raises(UserError, match="too large for fp16"):
        huge = LazyTensor.of([1], lambda: torch.tensor([1e6]))
        ExportFolder(tmp_path, "", "fp16").safetensors("huge.safetensors", {"a": huge})


@pytest.mark.parametrize("adapted", ["q", "qk", "kv", "qkv"])
def test_joined_adapters_change_the_joined_weight_alike(adapted):
    rows = {"q": 4, "k": 2, "v": 3}
    adapters = {f"a.{x}": Adapter(torch.rand(2, 5), torch.rand(rows[x], 2)) for x in adapted}
    changes = [
        each.up @ each.down if (each := adapters.get(f"a.{x}")) else torch.zeros(count, 5)
        for x, count in rows.items()
    ]
    (joined,) = KeyMap(joined=Fusion("qkv", rows)).adapters(adapters).values()
    torch.testing.assert_close(joined.up @ joined.down, torch.cat(changes))


def test_mistakes_are_named_and_leave_nothing_behind(tmp_path):
    out = tmp_path / "out"
    for run, settings, message in [
        (RUNS["bagel"], {"format": "diffusers"}, "Choose from: upstream"),
        (RUNS["lumina"], {"adapter": True}, "not trained with LoRA"),
        (ROOT / "tests/reference/nanovlm", {"ema": True}, "has no EMA"),
        (tmp_path, {}, "nor a published model"),
        (tmp_path / "a" / "b", {}, "is not a checkpoint"),
    ]:
        with pytest.raises(UserError, match=message):
            export(run, out, **settings)
        assert not any(tmp_path.iterdir())
    out.mkdir()
    (out / "mine.txt").write_text("mine")
    with pytest.raises(UserError, match="out"):
        export(RUNS["lumina"], out)
    assert [file.name for file in out.iterdir()] == ["mine.txt"]


@pytest.mark.timeout(200)
def test_a_run_ends_with_an_export_that_was_checked_at_its_start(tmp_path, small):
    assert "has no transformers" in refused(tmp_path, *small, "export.format=transformers")
    run = train(tmp_path, *small, "train.steps=2", "export.ema=true", ranks=2)
    found = weight_files(tmp_path / "exports/step-00000002-upstream-ema")
    del found["norm_final.weight"]
    torch.testing.assert_close(found, run.tensors("ema"), rtol=0, atol=0)


@pytest.mark.timeout(200)
@pytest.mark.parametrize("which", ["best", "last"])
def test_the_export_at_the_end_is_the_best_in_validation(tmp_path, small, which):
    """The learning rate warms up to far too much, so the last step is not the best."""
    settings = ["data.sources.0.holdout=0.2", "validation.every=1", "train.steps=4"]
    settings += ["optimizer.lr=1", "schedule={warmup_steps: 4, start: 0}"]
    settings += ["export={}" if which == "best" else "export.checkpoint=last"]
    train(tmp_path, *small, *settings)
    best = min(read_lines(tmp_path / "validation.jsonl"), key=lambda line: line["loss"])["step"]
    (out,) = (tmp_path / "exports").iterdir()
    assert best < 4 and out.name == f"step-{best if which == 'best' else 4:08d}-upstream"


@pytest.fixture
def uploads(monkeypatch):
    """Enough of the Hub to take a commit. It keeps each request's path and body."""
    requests = {"repository": {"id": "me/mine", "private": True, "files": []}}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            answer = repository = requests["repository"]
            repository["siblings"] = [{"rfilename": name} for name in repository["files"]]
            if "/tree/" in self.path:
                answer = [
                    {"type": "file", "path": n, "size": 1, "oid": ""} for n in answer["files"]
                ]
            self.send_response(404 if "theirs" in self.path else 200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def do_POST(self):
            requests[self.path] = body = self.rfile.read(int(self.headers["Content-Length"]))
            answer = {"url": f"{url}/me/mine", "commitOid": "0" * 40}
            answer["commitUrl"] = f"{url}/me/mine/commit/{'0' * 40}"
            if "/preupload/" in self.path:
                way = {"uploadMode": "regular", "shouldIgnore": False}
                answer = {"files": [{"path": f["path"]} | way for f in json.loads(body)["files"]]}
            self.send_response(403 if b"theirs" in body else 200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        yield requests
        server.shutdown()


def test_a_push_is_private_and_a_refused_one_keeps_the_export(tmp_path, uploads):
    out = export(RUNS["lumina"], tmp_path / "out", push="me/mine")
    created = json.loads(uploads["/api/repos/create"])
    assert created.get("private") or created["visibility"] == "private"
    lines = map(json.loads, uploads["/api/models/me/mine/commit/main"].splitlines())
    sent = {line["value"]["path"] for line in lines if line["key"] == "file"}
    assert sent == {file.name for file in out.iterdir()}
    shutil.rmtree(out)
    with pytest.raises(UserError, match="is complete"):
        export(RUNS["lumina"], out, push="theirs/model")
    assert weight_files(out)


def test_a_single_file_is_pushed_under_its_name(tmp_path, uploads):
    export(RUNS["lumina"], tmp_path / "mine.safetensors", push="me/mine")
    lines = map(json.loads, uploads["/api/models/me/mine/commit/main"].splitlines())
    assert [line["value"]["path"] for line in lines if line["key"] == "file"] == [
        "mine.safetensors"
    ]


def test_a_public_repository_is_pushed_to_only_on_purpose(tmp_path, uploads):
    uploads["repository"]["private"] = False
    with pytest.raises(UserError, match="is public"):
        export(RUNS["lumina"], tmp_path / "out", push="me/mine")
    assert list(uploads) == ["repository"] and not any(tmp_path.iterdir())
    export(RUNS["lumina"], tmp_path / "out", push="me/mine", public=True)
    assert "/api/models/me/mine/commit/main" in uploads


def test_a_push_removes_earlier_weights_and_nothing_else(tmp_path, uploads):
    stale = ["model-00001-of-00002.safetensors", "model.safetensors.index.json"]
    stale += ["pytorch_model.bin", "adapter_config.json"]
    others = ["README.md", "model.safetensors", "my_lora.safetensors", "old/model.safetensors"]
    uploads["repository"]["files"] = stale + others
    export(RUNS["nanovlm"], tmp_path / "out", push="me/mine")
    lines = map(json.loads, uploads["/api/models/me/mine/commit/main"].splitlines())
    assert {line["value"]["path"] for line in lines if line["key"] == "deletedFile"} == set(stale)
