"""A resumed run keeps the defaults that it began with."""

import hashlib
import json

import pytest

from ds_train.checkpoint.migrate import (
    DEFAULTS_VERSION,
    defaults_version,
    former_defaults,
    with_former_behaviour,
)
from ds_train.commands.train.preflight import preflight
from ds_train.families import load_recipe
from ds_train.families.lumina.recipe import LuminaSource
from ds_train.recipe.data_schema import Source
from tests.helpers import ROOT, train

# Of each bundled recipe as the first release resolved it. They are never made again.
DIGESTS = json.loads((ROOT / "tests/fixtures/v1/recipes.json").read_text())
NEWER_KEYS = {"encoder_cache_gib", "pooled_buckets", "memory_gib", "revision", "init_config"}
NEWER_KEYS |= {"ignore_config_keys", "fill_token", "missing_target", "stream", "ignore"}
OF_KOHYA = LuminaSource.model_fields.keys() - Source.model_fields.keys()
OF_KOHYA |= {"default_caption", "caption_extension", "recursive"}
OF_KOHYA |= {"repeats", "loss_weight", "prior_loss_weight"}
DIGESTS_2 = json.loads((ROOT / "tests/fixtures/v2/recipes.json").read_text())


def as_it_was(name, version):
    recipe = load_recipe(name, ["data.sources=[data/]"], former_defaults(version))
    values = with_former_behaviour(recipe, version).model_dump(mode="json")
    assert values["checkpoint"].pop("keep_timed") is None
    assert not (values["lora"] or {}).pop("allow_random_base", False)
    assert not values["checkpoint"].pop("keep_base")
    assert values.pop("preference") is values["schedule"].pop("stable_ratio") is None
    if recipe.family == "llada_o":
        assert not values.pop("diffusion")["complementary"]
    if recipe.family == "llada2":
        added = ("block_schedule", "complementary", "editing", "mask_noise")
        assert not any([*map(values["diffusion"].pop, added), values["chat"].pop("plain_text")])
        assert values["diffusion"].pop("weighting") == "none"
        assert values["sample"].pop("editing_threshold") is None
        del values["diffusion"]["mask_noise_steps"], values["sample"]["max_post_steps"]
    assert values.pop("parallel") == {"experts": 1} and not values["optimizer"].pop(
        "router_bias_lr"
    )
    for key in ("ranks", "dropout", "dora", "rslora", "quantize", "init_from", "revision"):
        assert not (values["lora"] or {}).pop(key, None)
    for section in (recipe.data, recipe.validation):
        listed = values["data" if section is recipe.data else "validation"]["sources"]
        for source, stated in zip(section.sources, listed, strict=True):
            assert OF_KOHYA.isdisjoint(source.model_fields_set)
            for key in OF_KOHYA & stated.keys():
                del stated[key]
    for key in ("goal", "metrics", "limit", "clip_model"):
        del values["validation"][key]
    for key in ("batch_tokens", "think", "think_tokens", "batch_size")[
        : 3 if recipe.family == "lumina" else 4
    ]:
        values["sample"].pop(key, None)
    return values


def without_newer_keys(pairs):
    return {key: value for key, value in pairs if key not in NEWER_KEYS}


def begin_with_the_first_defaults(run):
    (checkpoint := run / "checkpoints/step-00000001").mkdir(parents=True)
    (checkpoint / "manifest.json").write_text('{"version": 1}')
    return run


@pytest.mark.parametrize("name", DIGESTS)
def test_a_bundled_recipe_resolves_as_it_did_for_a_run_that_began_then(tmp_path, name):
    values = as_it_was(name, defaults_version(begin_with_the_first_defaults(tmp_path)))
    assert not values["data"].get("pooled_buckets")
    values = json.loads(json.dumps(values), object_pairs_hook=without_newer_keys)
    digest = hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
    assert digest.startswith(DIGESTS[name]), "list the former value in checkpoint/migrate.py"


@pytest.mark.parametrize("name", DIGESTS_2)
def test_and_as_it_did_under_the_second_defaults(name):
    digest = hashlib.sha256(json.dumps(as_it_was(name, 2), sort_keys=True).encode()).hexdigest()
    assert digest.startswith(DIGESTS_2[name]), "list the former value in checkpoint/migrate.py"


def test_todays_defaults_lose_no_work_and_hide_an_answers_length():
    recipes = {name: load_recipe(name, ["data.sources=[data/]"]) for name in DIGESTS_2}
    for recipe in recipes.values():
        assert recipe.checkpoint.every_minutes == 30 and (recipe.checkpoint.keep or 2) >= 2
    sizes = ("tiny", "smollm2", "lora", "finetune")
    assert [recipes[f"llada_o/{size}"].completed().text.fill for size in sizes] == [16, 4, 32, 1]


def test_an_earlier_run_goes_on_exporting_its_raw_weights():
    recipe = load_recipe("lumina/tiny", ["export={}"], former_defaults(2))
    assert recipe.export.ema is None and with_former_behaviour(recipe, 2).export.ema is False


def test_what_the_user_states_still_applies(tmp_path, shards):
    mine = tmp_path / "mine.yaml"
    mine.write_text(
        f"{{extends: lumina/lora, data: {{sources: [{shards}]}}, train: {{compile: true}}}}"
    )

    def resolved(run, *overrides):
        recipe, _ = preflight(str(mine), [f"run.dir={run}", *overrides])
        train = recipe.train
        return recipe.flow.pooled_weight, train.micro_batch_tokens, train.fp32_reduce, train.compile

    old = begin_with_the_first_defaults(tmp_path / "old")
    assert resolved(tmp_path / "new") == (0, "auto", True, True)
    assert resolved(old) == (1, 8704, False, True)
    assert resolved(old, "train={micro_batch_tokens: auto, fp32_reduce: true}") == (
        1,
        "auto",
        True,
        True,
    )


def test_a_cache_made_for_the_lora_recipe_keeps_its_buckets():
    lora, full = (load_recipe(f"lumina/{n}", ["data.sources=[a]"]) for n in ("lora", "finetune"))
    assert lora.buckets(lora.data.resolutions[0]) == full.buckets(full.data.resolutions[0])


@pytest.mark.timeout(200)
def test_later_checkpoints_of_such_a_run_keep_them_too(tmp_path, small):
    run = train(tmp_path, *small, "train.steps=1")
    assert run.checkpoint.manifest.defaults == DEFAULTS_VERSION
    manifest = json.loads((file := run.checkpoint.path / "manifest.json").read_text())
    del manifest["defaults"]
    manifest["recipe"]["train"] |= {"fp32_reduce": False, "compile": False}
    manifest["recipe"]["data"]["max_skipped"] = 0.5
    manifest["recipe"]["checkpoint"] = {"every": 0, "every_minutes": None}
    for each in manifest["recipe"]["data"]["sources"]:
        del each["stream"], each["ignore"]
    (run.checkpoint.path / "checksums.json").unlink()
    file.write_text(json.dumps(manifest))
    for steps in (2, 3):
        run = train(tmp_path, *small, f"train.steps={steps}")
        assert run.output.count("changed") == 1 and "changed train.steps" in run.output
        assert run.checkpoint.manifest.recipe["train"]["fp32_reduce"] is False
