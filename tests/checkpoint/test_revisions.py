"""A run keeps the commit with which it began, whatever is pushed to the Hub later."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from ds_train.checkpoint.revisions import resolve
from ds_train.commands.cache.command import cache
from ds_train.errors import UserError
from ds_train.families import load_recipe
from ds_train.recipe.names import HubName
from tests.conftest import REFERENCE_DIR
from tests.families.lumina.conftest import encoders, gemma, vae  # noqa: F401
from tests.helpers import export
from tests.text_helpers import numbered_tokenizer, source, write_jsonl

pytestmark = pytest.mark.timeout(200)


def with_other_weights(folder, out):
    shutil.copytree(folder, out)
    weights = load_file(folder / "model.safetensors")
    save_file({n: t + 1 for n, t in weights.items()}, out / "model.safetensors", {"format": "pt"})
    return out


def test_a_name_is_read_back_as_it_was_written():
    rng = random.Random(0)
    for _ in range(300):
        branch = "".join(rng.choices("ab1./-_%@+ é", k=rng.randint(1, 8)))
        revision = rng.choice([None, branch, "refs/pr/12", "refs/convert/parquet"])
        name = HubName(
            "own-er/Model_2.0", revision, rng.choice([None, "ae.safetensors", "a/b.json"])
        )
        assert HubName.of(str(name)) == name


def test_a_revision_is_a_branch_a_tag_or_a_commit(tmp_path, hub):
    main, older = hub.push("o/m", tmp_path), hub.push("o/m", tmp_path, "v1", "team/old")

    def pinned(model):
        return resolve(load_recipe("llada2/tiny", [f"model={model}"])).recipe.model.init_from

    assert pinned("{init_from: o/m}") == f"o/m@{main}"
    for revision in ("v1", "team/old", older):
        assert pinned(f"{{init_from: o/m, revision: '{revision}'}}") == f"o/m@{older}"
    assert pinned("{init_from: o/m@v1}") == f"o/m@{older}"
    with pytest.raises(UserError, match="o/m has no revision 'v2'"):
        pinned("{init_from: o/m, revision: v2}")
    with pytest.raises(UserError, match="revision needs a Hub name in init_from"):
        pinned(f"{{init_from: {tmp_path}, revision: v1}}")


def test_a_resume_and_an_export_use_the_commit_of_the_start(tmp_path, hub):
    release = shutil.copytree(REFERENCE_DIR / "llada2", tmp_path / "release")
    size = json.loads((release / "config.json").read_text())["vocab_size"]
    numbered_tokenizer(release, size, eos_token=("<end>", 3), mask_token=("<mask>", 4))
    (release / "modeling_llada2_moe.py").write_text("first")
    first = hub.push("o/m", release)
    table = write_jsonl(tmp_path / "a.jsonl", [{"question": "w5", "answer": "w6 w7"}] * 4)
    settings = ["model.init_from=o/m", source(table), "chat.max_tokens=64", "data.workers=0"]
    settings += ["train={steps: 1, batch_size: 2}", "sample.prompts=[]", "validation.sources=[]"]
    hub.train(tmp_path / "run", *settings, recipe="llada2/lora", ranks=2)

    later = with_other_weights(release, tmp_path / "later")
    (later / "modeling_llada2_moe.py").write_text("second")
    hub.push("o/m", later)
    run = hub.train(tmp_path / "run", *settings, "train.steps=2", recipe="llada2/lora")
    assert "Resuming from" in run.output and run.checkpoint.manifest.revisions == {"o/m": first}
    assert f"o/m@{first}" in (run.path / "recipe.yaml").read_text()
    assert (export(run.path, tmp_path / "a") / "modeling_llada2_moe.py").read_text() == "first"
    adapters = export(run.path, tmp_path / "b", adapter=True)
    config = json.loads((adapters / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("o/m", first)

    converted = export("o/m", tmp_path / "c", f"model.revision='{first}'")
    weights = [load_file(folder / "model.safetensors") for folder in (converted, release)]
    torch.testing.assert_close(*weights)


def test_a_cache_keeps_its_encoders_commit(tmp_path, hub, small, encoders, gemma):  # noqa: F811
    first = hub.push("o/gemma", gemma)
    settings = [*small, *encoders, "encoders.text.path=o/gemma", f"run.dir={tmp_path / 'run'}"]
    cache(load_recipe("lumina/tiny", settings), out := tmp_path / "cache")
    hub.push("o/gemma", with_other_weights(gemma, tmp_path / "later"))
    cache(load_recipe("lumina/tiny", settings), out)
    assert json.loads((out / "cache.json").read_text())["revisions"] == {"o/gemma": first}
    run = hub.train(tmp_path / "run", "train.steps=1", recipe=out / "recipe.yaml")
    assert run.checkpoint.manifest.recipe["encoders"]["text"]["path"] == f"o/gemma@{first}"
    with pytest.raises(AssertionError, match=f"encoders.text.path: o/gemma@{first} -> "):
        later = ["encoders.text.path=o/gemma", "train.steps=1"]
        hub.train(tmp_path / "other", *later, recipe=out / "recipe.yaml")
