import json

import pytest

from ds_train.commands.train.preflight import preflight
from ds_train.errors import UserError
from ds_train.recipe.names import ZERO_CONFIGS
from ds_train.recipe.zero import schema as zero_schema

STAGE_3 = {"zero_optimization": {"stage": 3}}
WITH_AUTO_VALUES = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 16},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps"], "auto")},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}},
    "zero_optimization": {
        "stage": 3,
        "offload_param": {"device": "none", "pin_memory": True},
        "sub_group_size": 1e9,
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_gather_16bit_weights_on_model_save": True,
    },
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "steps_per_print": 2000,
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}


@pytest.fixture
def zero_from(tmp_path):
    def load(config, *overrides):
        path = tmp_path / "mine.json"
        path.write_text(config if isinstance(config, str) else json.dumps(config))
        return preflight("lumina/tiny", [f"deepspeed={path}", *overrides])[1]

    return load


@pytest.mark.parametrize("name", ZERO_CONFIGS.files())
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_deepspeed_accepts_the_bundled_configs(name, precision):
    from deepspeed.runtime.config import DeepSpeedConfig

    _, zero = preflight("lumina/tiny", [f"deepspeed={name}"])
    parsed = DeepSpeedConfig(zero.for_deepspeed(precision, num_ranks=16, per_host=8))
    assert parsed.zero_optimization_stage == int(name[4])
    assert parsed.bfloat16_config.enabled == (precision == "bf16")
    assert parsed.float16_config.enabled == (precision == "fp16")
    assert (parsed.grad_accum_dtype, str(parsed.communication_data_type)) == (
        "fp32",
        "torch.float32",
    )
    assert not parsed.timers_config.enabled, "it would wait for the GPU at every forward pass"
    assert parsed.zero_config.zero_hpz_partition_size == (8 if "hybrid" in name else 1)


def test_our_keys_are_deepspeeds():
    from deepspeed.runtime import constants, precision_config
    from deepspeed.runtime.zero import config, offload_config

    for ours, theirs in [
        (zero_schema.ZeroOptimization, config.DeepSpeedZeroConfig),
        (zero_schema.ParameterOffload, offload_config.DeepSpeedZeroOffloadParamConfig),
        (zero_schema.OptimizerOffload, offload_config.DeepSpeedZeroOffloadOptimizerConfig),
        (zero_schema.Fp16, precision_config.DeepSpeedFP16Config),
    ]:
        assert set(ours.model_fields) <= {f.alias or n for n, f in theirs.model_fields.items()}
    named = {value for value in vars(constants).values() if isinstance(value, str)}
    _, zero = preflight("lumina/tiny", [])
    assert set(zero.for_deepspeed("fp32", 1, 1)) - named <= {"zero_optimization", "timers"}


def test_auto_values_are_filled_in(zero_from):
    config = zero_from(WITH_AUTO_VALUES, "optimizer.clip=0.3").for_deepspeed("bf16", 1, 1)
    assert "auto" not in json.dumps(config) and "optimizer" not in config
    assert config["gradient_clipping"] == 0.3
    assert config["bf16"]["enabled"] and not config["fp16"]["enabled"]
    assert config["zero_optimization"]["reduce_bucket_size"] > 0


def test_other_trainers_spellings_mean_the_same(zero_from):
    theirs = {"max_live_parameters": 9, "stage3_gather_fp16_weights_on_model_save": True}
    theirs |= {"stage": 3, "cpu_offload": True, "round_robin_gradients": True}
    ours = {"stage3_max_live_parameters": 9, "stage3_gather_16bit_weights_on_model_save": True}
    ours |= {"stage": 3, "offload_optimizer": {"device": "cpu"}}
    idle = {"tensorboard": {"enabled": False}, "compile": {"backend": "inductor"}}
    found = zero_from({"zero_optimization": theirs, "bfloat16": {"enabled": True}} | idle)
    assert found.values == {"zero_optimization": ours, "bf16": {"enabled": True}}
    assert zero_from({"zero_optimization": {"stage": 0}}).stage == 1


def test_stage_1_never_overlaps_its_reductions(zero_from):
    zero = zero_from({"zero_optimization": {"stage": 1, "overlap_comm": True}})
    assert zero.for_deepspeed("fp32", 2, 2)["zero_optimization"]["overlap_comm"] is False


def test_a_scheduler_with_auto_values_yields_to_the_recipe(zero_from):
    assert "scheduler" not in zero_from(WITH_AUTO_VALUES, "schedule.kind=cosine").values


def test_an_open_precision_follows_the_config(zero_from):
    assert zero_from(STAGE_3).precision("bf16") == "bf16"
    assert zero_from(STAGE_3 | {"fp16": {"enabled": True}}).precision("bf16") == "fp16"
    assert zero_from(STAGE_3 | {"bf16": {"enabled": False}}).precision("bf16") == "fp32"


def test_gradients_are_in_fp32_unless_the_recipe_or_the_config_says_otherwise(zero_from):
    def summed_in(config, *overrides):
        settings = zero_from(config, *overrides).for_deepspeed("bf16", 2, 2)
        return settings["communication_data_type"], settings["data_types"]["grad_accum_dtype"]

    stating = STAGE_3 | {"communication_data_type": "bf16"}
    assert summed_in(STAGE_3) == ("fp32", "fp32")
    assert summed_in(stating) == summed_in(STAGE_3, "train.fp32_reduce=false") == ("bf16", "bf16")
    with pytest.raises(UserError, match=r"contradicts train\.fp32_reduce"):
        summed_in(stating, "train.fp32_reduce=true")


def test_comments_and_windows_text_are_read(zero_from):
    assert zero_from('\ufeff{\r\n// mine\r\n"zero_optimization": {"stage": 2,},\r\n}').stage == 2


@pytest.mark.parametrize(
    "settings",
    [
        {"gradient_clipping": 0.5},
        {"train_batch_size": 7},
        {"gradient_accumulation_steps": 4},
        {"bf16": {"enabled": True}},
        {"optimizer": {"type": "AdamW", "params": {"lr": 0.9}}},
        {"scheduler": {"type": "WarmupCosineLR", "params": {"cos_min_ratio": 0}}},
        {"communication_data_type": "fp16"},
    ],
)
def test_a_contradiction_names_both_files(zero_from, settings):
    with pytest.raises(UserError, match=r"mine\.json: .* contradicts .* in lumina/tiny"):
        zero_from(STAGE_3 | settings, "train.precision=fp32")


def test_agreement_is_no_contradiction(zero_from):
    stated = {"gradient_clipping": 2, "optimizer": {"params": {"lr": 1e-5, "betas": [0.9, 0.95]}}}
    assert zero_from(STAGE_3 | stated, "optimizer={clip: 2, lr: 1e-5}").stage == 3


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"zero_optimisation": {"stage": 3}}, "Did you mean 'zero_optimization'?"),
        (STAGE_3 | {"gradient_cliping": "auto"}, "Did you mean 'gradient_clipping'?"),
        (STAGE_3 | {"data_types": {"grad_acum_dtype": "fp32"}}, "'data_types.grad_accum_dtype'?"),
        (
            STAGE_3 | {"activation_checkpointing": {"profile": True}},
            "set train.activation_checkpointing",
        ),
        ({"zero_optimization": {"stage": 4}}, "should be 1, 2 or 3"),
        (STAGE_3 | {"tensor_parallel": {"autotp_size": 2}}, "no tensor parallelism"),
        ({"zero_optimization": {"stage": 3, "zero_quantized_weights": True}}, "would change"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "NVMe"),
        ({"zero_optimization": {"stage": 2, "zero_hpz_partition_size": 2}}, "need stage 3"),
        ('{"zero_optimization": {"stage": 3, "stage": 2}}', "duplicate key 'stage'"),
        ('{"zero_optimization": {"stage": 3}', "invalid JSON"),
        ("[]", "is a JSON object"),
    ],
)
def test_mistakes_are_named(zero_from, config, message):
    with pytest.raises(UserError) as error:
        zero_from(config)
    assert message in str(error.value) and "mine.json" in str(error.value)


def test_hybrid_groups_must_divide_the_ranks(zero_from):
    zero = zero_from({"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 2}})
    with pytest.raises(UserError, match="must divide the 3 ranks"):
        zero.for_deepspeed("fp32", num_ranks=3, per_host=3)
