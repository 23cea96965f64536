import subprocess
import sys

import pytest
import yaml

from ds_train.commands.train.preflight import preflight
from ds_train.errors import UserError
from ds_train.families import load_recipe
from ds_train.recipe.names import RECIPES


@pytest.fixture
def recipe_from(tmp_path):
    def load(text, *overrides):
        path = tmp_path / "mine.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_recipe(str(path), overrides)

    return load


@pytest.mark.parametrize("name", RECIPES.files())
def test_bundled_recipes_are_valid(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for earlier_stage in ("modus-stage1", "modus-stage2"):
        (tmp_path / "runs" / earlier_stage).mkdir(parents=True)
    recipe, zero = preflight(name, ["data.sources=[{path: builtin:scenes}]"])
    assert (recipe.run.dir, zero.stage) == (f"runs/{name.replace('/', '-')}", 3)


def test_validation_imports_nothing_heavy():
    code = (
        "import sys, ds_train.cli, ds_train.train; ds_train.train.preflight('lumina/tiny', []);"
        "print(sorted({'torch', 'deepspeed', 'transformers', 'diffusers'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_layers_merge_in_order(tmp_path, recipe_from):
    (tmp_path / "base.yaml").write_text("extends: lumina/tiny\noptimizer: {lr: 0.5, clip: 3}")
    recipe = recipe_from("extends: base.yaml\noptimizer: {lr: 1e-4, eps: 1}", "optimizer.eps=2")
    assert (recipe.optimizer.lr, recipe.optimizer.clip, recipe.optimizer.eps) == (1e-4, 3, 2)
    assert (recipe.model.size, recipe.run.dir) == ("tiny", "runs/mine")


def test_the_schema_decides_each_type(recipe_from):
    text = (
        "extends: lumina/tiny\ntrain: {steps: 1e5, batch_size: 010}\nsample: {prompts: [no, 1.10]}"
    )
    recipe = recipe_from(text, "run.dir=007", "train.micro_batch_tokens=16_384", "ema.decay=null")
    assert (recipe.train.steps, recipe.train.batch_size) == (100_000, 10)
    assert (recipe.sample.prompts, recipe.run.dir) == (("no", "1.10"), "007")
    assert (recipe.train.micro_batch_tokens, recipe.ema.decay) == (16_384, None)


def test_overrides_reach_into_lists_and_replace_them():
    overrides = ["data.sources=[a, {path: b}]", "data.sources.1.weight=3"]
    sources = load_recipe("lumina/tiny", overrides).data.sources
    assert [(source.path, source.weight) for source in sources] == [("a", None), ("b", 3)]


def test_an_alternative_key_replaces_the_inherited_one():
    overrides = ["train.epochs=2", "train.batch_tokens=500", "schedule.warmup_ratio=0.1"]
    recipe = load_recipe("lumina/tiny", overrides)
    assert (recipe.train.steps, recipe.train.batch_size, recipe.schedule.warmup_steps) == (
        None,
    ) * 3


def test_files_as_people_save_them(recipe_from):
    clean = "extends: lumina/tiny\ntrain:\n  steps: 7\noptimizer: {lr: 0.1}\n"
    messy = (
        "\ufeff---\r\nextends: 'lumina/tiny'  # base\r\nlog:\r\n#  every: 3\r\n"
        'train:\r\n  <<: {steps: 1}\r\n  steps: "7"\r\noptimizer: {lr: 1E-1}'
    )
    assert recipe_from(messy) == recipe_from(clean)


def test_a_resolved_recipe_loads_as_itself(recipe_from):
    overrides = ["data.sources=[{path: x}]", "sample.prompts=['null', 'a: b', '1e3']"]
    recipe = load_recipe("lumina/finetune", overrides)
    assert recipe_from(yaml.safe_dump(recipe.model_dump(mode="json"))) == recipe


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "train:\n  stesp: 3",
            "mine.yaml:3: unknown key 'train.stesp'. Did you mean 'train.steps'?",
        ),
        ("optimiser: {lr: 1}", "Did you mean 'optimizer'?"),
        ("train: {lr: 1}", "Did you mean 'optimizer.lr'?"),
        ("optimizer: {learning_rate: 1}", "Did you mean 'optimizer.lr'?"),
        ("data: {sources: [{path: a, wieght: 2}]}", "Did you mean 'data.sources.0.weight'?"),
        ("train.steps: 3", "write dotted keys as nested ones"),
        (
            "log:\n  every: 1\n  every: 2",
            "mine.yaml:4: duplicate key 'log.every', first set on line 3",
        ),
        ("train: {steps: true}", "train.steps: should be a valid integer"),
        ("train: {steps: 2.5}", "train.steps: should be a valid integer"),
        ("train: {steps: 2, epochs: 1}", "exactly one of train.steps and train.epochs"),
        ("train: 5", "train should hold keys and values"),
        ("optimizer: {lr: nan}", "optimizer.lr: should be a finite number"),
        ("optimizer: {lr: 0}", "every part is frozen"),
        ("optimizer: {part_lr: {block: 0}}", "Did you mean 'blocks'?"),
        ("family: lumnia", "Did you mean 'lumina'?"),
        ("family: json:loads", "not a subclass"),
        ("model: {width: 120}", "must be even numbers that add up to"),
        ("data: {resolutions: [30]}", "30 is not a multiple of a patch's 4 pixels"),
        ("data: {resolutions: [8]}\nflow: {pooled_weight: 1}", "flow.pooled_weight=0"),
        ("captions: {system_prompt: aesthetic}", "Did you mean 'aesthetics'?"),
        ("run:\n\tseed: 1", "Use spaces instead of tabs"),
        ("run:\xa0\n  seed: 1", "no-break spaces"),
        ("run: !!python/object/apply:os.getcwd []", "is not allowed"),
        ("run: &loop {dir: *loop}", "32 levels"),
    ],
)
def test_mistakes_are_named(recipe_from, text, message):
    with pytest.raises(UserError) as error:
        recipe_from(f"extends: lumina/tiny\n{text}")
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds keys and values"),
        ("train: {steps: 1}", "'family' is required"),
        ("extends: mine.yaml", "extends itself"),
        ("extends: lumina/tin", "Did you mean 'lumina/tiny'?"),
        ("extends: lumina/finetune", "'data.sources' is required"),
        ("family: lumina\n# café".encode("cp1252"), "mine.yaml:2: this is not UTF-8"),
    ],
)
def test_unusable_files_are_named(recipe_from, text, message):
    with pytest.raises(UserError) as error:
        recipe_from(text)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=3", "command line: unknown key 'train.step'. Did you mean 'train.steps'?"),
        ("trian.steps=3", "command line: unknown key 'trian'"),
        ("model.heads=5", "and the command line: model: heads (5) must divide width"),
        ("data.sources=[]", "data.sources must not be empty"),
        ("train.steps", "Write key=value"),
        ("train.steps=[1", "override train.steps:1: invalid YAML"),
        ("data.sources.3.weight=1", "data.sources is a list of 1"),
        ("data.sources=shards/", "data.sources should be a list"),
        ("data.sources=[{path: no/such/folder}]", "nothing matches no/such/folder"),
        ("model.init_from=no/such/run", "model.init_from: no/such/run does not exist"),
        ("deepspeed=zero33", "Did you mean 'zero3'?"),
        ("deepspeed=Auto", "Did you mean 'auto'?"),
        ("train.micro_batch_tokens=0", "should be a count above 0, or auto"),
    ],
)
def test_bad_overrides_are_named(override, message):
    with pytest.raises(UserError) as error:
        preflight("lumina/tiny", [override])
    assert message in str(error.value)


def test_a_key_of_the_same_name_in_an_unrelated_section_is_no_near_miss():
    with pytest.raises(UserError, match=r"unknown key 'lora.timesteps'. Choose from: rank, alpha"):
        load_recipe("lumina/tiny", ["lora.timesteps=uniform"])


def test_one_mistake_gives_one_line():
    with pytest.raises(UserError) as error:
        load_recipe("lumina/tiny", ["data.resolutions=[large]"])
    assert len(str(error.value).splitlines()) == 1
